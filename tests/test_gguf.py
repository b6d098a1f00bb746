"""What is read from a GGUF file, and what is refused, before any server starts."""

import shutil

import gguf
import pytest

from pgg_local.config.compose import compose
from pgg_local.engines.files.checkpoint import open_checkpoint
from pgg_local.engines.template import PROBE
from pgg_local.workflows.plan import make_plan
from tests import lora
from tests.gguf_files import add_byte_level_vocabulary, write_gguf

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    lora.write_base(folder / "base")
    return write_gguf(folder / "base", folder / "Tiny.gguf", "From The Header")


@pytest.mark.parametrize(
    ("file", "display_name"),
    [
        ("Qwen3-8B-UD-Q4_K_XL.gguf", "Qwen3 8B"),
        ("Mistral-7B-Instruct.i1-IQ3_XS.GGUF", "Mistral 7B"),
        ("gemma-3-4b-it-qat-bf16.gguf", "gemma 3 4b"),
        ("phi-4-q4_k_m-imat.gguf", "phi 4"),
        ("Q4_K_M.gguf", "From The Header"),
        ("ggml-model-f16.gguf", "From The Header"),
        ("sha256-0a1b", "From The Header"),
    ],
)
def test_the_tables_name_the_file_type_and_the_prompts_do_not(path, tmp_path, file, display_name):
    model = compose([f"model={shutil.copy(path, tmp_path / file)}"]).seats[0]
    assert (model.display_name, model.name) == (display_name, f"{display_name} F32")
    assert model.name_in_labels == display_name


def test_a_hub_id_names_its_quantisation():
    model = compose(["model=owner/Llama-3.1-8B-Instruct-GGUF:q4_k_m"]).seats[0]
    assert (model.display_name, model.name) == ("Llama 3.1 8B", "owner/Llama-3.1-8B-Instruct-GGUF:Q4_K_M")
    assert model.name_in_labels == "owner/Llama-3.1-8B-Instruct-GGUF"  # What a label sees as `model`.


def test_the_fingerprint_follows_the_content_and_nothing_around_it(path, tmp_path):
    def plan(file):
        return make_plan(compose([f"model={file}", "model.display_name=X", f"out={tmp_path / 'run'}"]))

    copy = shutil.copy(path, tmp_path / "blob")
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "a"}', encoding="utf-8")
    assert plan(copy).fingerprint == plan(path).fingerprint
    assert plan(copy).specs[0].checkpoint.chat.eos == plan(path).specs[0].checkpoint.chat.eos
    copy.write_bytes(path.read_bytes()[:-4] + bytes(4))
    assert plan(copy).fingerprint != plan(path).fingerprint


def test_a_start_token_that_the_template_leaves_to_llama_cpp_is_written(path, tmp_path):
    def with_start_token(writer, folder):
        add_byte_level_vocabulary(writer, folder)
        writer.add_add_bos_token(True)
        writer.add_chat_template(
            "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}assistant: "
        )

    file = write_gguf(path.parent / "base", tmp_path / "Tiny.gguf", None, with_start_token)
    checkpoint = open_checkpoint(compose([f"model={file}"]).seats[0])
    assert checkpoint.chat.render(PROBE).startswith("<|im_start|>system: ")
    assert open_checkpoint(checkpoint.model).model == checkpoint.model


@pytest.mark.parametrize("length", [0, 3, 100, 5000, -1])
def test_a_file_that_is_cut_short_is_refused(cli, path, tmp_path, length):
    (tmp_path / "cut.gguf").write_bytes(path.read_bytes()[:length])
    result = cli("model=cut.gguf", "out=run")
    assert result.status == 2
    assert "not a whole GGUF file" in result.err
    assert not (tmp_path / "run").exists()


def test_a_missing_part_and_a_file_without_a_model_are_refused(cli, path, tmp_path):
    shutil.copy(path, "tiny-00001-of-00002.gguf")
    assert "tiny-00002-of-00002.gguf is missing" in cli("model=tiny-00001-of-00002.gguf").err
    writer = gguf.GGUFWriter(tmp_path / "vector.gguf", "controlvector")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert "holds no language model" in cli("plan", "model=vector.gguf").err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model.adapter=owner/adapter"], "takes no adapter"),
        (["model.steering.vector={path}", "model.steering.layer=0"], "takes no steering"),
        (["model.dtype=bfloat16"], "takes no dtype=bfloat16"),
        (["model.gpus=2"], "takes no gpus=2"),
        (["model.engine_args.enforce_eager=true"], "takes no engine_args.enforce_eager"),
        (["engine=transformers"], "engine=transformers cannot play"),
        (["model.engine_args.max_model_len=100"], "the context of"),
    ],
)
def test_what_it_cannot_do_is_refused(cli, path, keys, message):
    result = cli("plan", f"model={path}", *(key.format(path=path) for key in keys))
    assert result.status == 2
    assert message in result.err


def test_the_engine_plays_no_other_model(cli):
    assert "plays GGUF models" in cli("model=smollm2", "engine=llamacpp").err


def test_doctor_and_play_say_how_to_install_the_server(cli, path, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "brew install llama.cpp" in cli("doctor", f"model={path}").out
    assert "conda-forge" in cli(f"model={path}", "out=run").err
    assert not (tmp_path / "run").exists()
