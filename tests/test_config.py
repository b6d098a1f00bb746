"""What people type and save gives the same config as the clean form."""

from pathlib import Path

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra

from pgg_local.config.choices import presets
from pgg_local.config.complete import amend
from pgg_local.config.compose import compose, compose_jobs
from pgg_local.config.files import bundled
from pgg_local.config.identity import fingerprint
from pgg_local.config.schema import Model
from pgg_local.errors import UserError
from pgg_local.play import design
from pgg_local.play.design import Cell
from pgg_local.play.prompts import Prompts
from tests.fakes import write_model


@pytest.mark.parametrize(
    ("study", "decisions", "players", "reasons"), [(1, 72_000, 2, True), (2, 72_000, 2, False), (3, 24_000, 4, False)]
)
def test_the_studies_are_the_papers(study, decisions, players, reasons):
    config = compose([f"+study={study}"])
    assert sum(design.cells(config).values()) * config.game.rounds * config.game.players == decisions
    assert config.game.model_dump() == {"rounds": 20, "players": players, "endowment": 10, "multiplier": 1.6}
    assert (config.study, config.temperature) == (str(study), 1.0)
    assert config.reasoning == config.reminder == reasons


def test_every_preset_is_valid_and_names_its_hardware():
    models = {name: Model.model_validate(preset) for name, preset in presets().items()}
    assert all(model.hardware for model in models.values())
    assert [models[name].gpus for name in ("llama4", "llama4-scout", "qwen3")] == [8, 4, 4]
    assert sum(model.needs_gpu and model.gpus == 1 for model in models.values()) >= 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("model=SmolLM2", "model=smollm2"),
        ("model=Llama-4", "model=llama4"),
        ("model=huggingfacetb/smollm2-360m-instruct", "model=smollm2-360m"),
        ("opponent=Free-Rider", "opponent=free_rider"),
        ("++study='2'", "study=2"),
        ("pairings=nnnn", "pairings=[NNNN]"),
        ("pairings=CCSS,SSCC", "pairings=[CCSS,SSCC]"),
        ("pairings=['CCSS', \"SSCC\"]", "pairings=[CCSS,SSCC]"),
        ("conditions=[No-Name]", "conditions=[no_name]"),
        ("contrasts=[[Name,No-Name]]", "contrasts=[[name,no_name]]"),
        ("model.dtype=FP32", "model.dtype=float32"),
        ("temperature=1", "temperature=1.0"),
        ("out=~/é b/", "out=~/é b"),
    ],
)
def test_other_spellings(typed, clean):
    assert compose([typed]) == compose([clean])


@pytest.mark.parametrize("text", ["Zoë's model (v2), 50%", "${HOME}", "$(date) {x", "007", "a=b", "通义"])
def test_text_stays_as_typed(text):
    config = compose([f"model.display_name={text}", f"out=/tmp/{text}"])
    assert (config.seats[0].display_name, config.out) == (text, f"/tmp/{text}")
    assert Prompts(config).of(Cell("name", "NNNN", "pool"), 0).label(1) == text


def test_the_opponent_is_the_model_with_its_overrides_unless_it_is_chosen():
    same = compose(["model=smollm2-360m", "model.dtype=float32", "opponent.display_name=Twin"])
    assert same.seats[1] == same.seats[0].model_copy(update={"display_name": "Twin"})
    other = compose(["model.dtype=float32", "opponent=smollm2-360m"])
    assert (other.seats[1].dtype, other.seats[1].display_name) == ("auto", "SmolLM2 360M")
    assert [model.id for model in other.seats] == [other.seats[0].id] + [other.seats[1].id] * 3


def test_another_id_never_keeps_a_presets_name():
    config = compose(["model=llama4", "model.id=acme/Great-7B-Instruct"])
    assert config.seats[0].display_name == config.seats[1].display_name == "Great 7B"


def test_an_opponent_with_an_id_of_its_own_inherits_nothing():
    config = compose(["model=matcher", "model.chat_template={{ 1 }}", "opponent.id=acme/Great-7B"])
    assert config.seats[1] == compose(["opponent=acme/Great-7B"]).seats[1]


def test_another_id_keeps_the_name_that_a_study_gives_the_opponent(tmp_path):
    (tmp_path / "mine.yaml").write_text("opponent:\n  display_name: Twin\n", encoding="utf-8")
    config = compose([f"study={tmp_path / 'mine'}", "model.id=acme/Great"])
    assert [model.display_name for model in config.seats[:2]] == ["Great", "Twin"]


def test_a_stored_config_can_grow_by_a_built_in_condition():
    stored = compose(["conditions=name", "labels.name=Bob"]).model_copy(update={"labels": {"name": "Bob"}})
    labels = amend(stored, ["conditions=name,human"]).labels
    assert (labels["name"], labels["human"]) == ("Bob", "a human")


def test_amending_a_stored_config():
    stored = compose(["study=2"])
    assert amend(stored, []) == stored
    assert amend(stored, ["model.dtype=float32", "games=3"]) == compose(["study=2", "model.dtype=float32", "games=3"])


def test_uniform_pairings_follow_the_number_of_players():
    assert compose(["study=3", "game.players=3"]).pairings == ["CCC", "NNN", "SSS"]


@pytest.mark.slow
def test_a_sweep_is_the_product_of_its_values():
    keys = ["+study=2,3", "seed=range(2)", "pairings=[CC,SS]", "game.players=2", "out=/a,b"]
    runs = [job.config for job in compose_jobs([*keys, "model.display_name=Zoë's,'x,y'"], multirun=True)]
    assert len(runs) == 8
    assert runs[1] == compose(["study=2", "seed=0", *keys[2:], "model.display_name='x,y'"])


@pytest.mark.slow
def test_the_fingerprint_covers_what_changes_a_move_and_nothing_else():
    same = ["games=9", "pairings=NNNN", "conditions=self", "wordings=rules", "out=x", "shards=2", "engine=vllm"]
    same += ["model.gpus=2", "model.url=http://127.0.0.1:1", "model.engine_args.max_num_seqs=4"]
    other = ["seed=1", "temperature=0.5", "decoding=sample", "reasoning=true", "reminder=true", "opponent=matcher"]
    other += ["game.rounds=5", "game.players=3", "game.endowment=5", "game.multiplier=2", "model.dtype=float32"]
    other += ["model.quantization=fp8", "model.display_name=X", "model.revision=v1", "model.chat_template={{ 1 }}"]
    other += ["model.engine_args.kv_cache_dtype=fp8"]
    assert fingerprint(compose(same)) == fingerprint(compose([]))
    assert len({fingerprint(compose(keys)) for keys in [[], *([key] for key in other)]}) == len(other) + 1


def test_composing_inside_another_hydra_application():
    with hydra.initialize_config_dir(str(bundled("conf")), version_base=None):
        outer = GlobalHydra.instance().hydra
        assert compose(["study=controls", "model=phi4", "engine=server"]).games == 20
        assert GlobalHydra.instance().hydra is outer


WORDING = """\
# Café
system: |
  你和{{ label }}玩游戏。{{ disposition }}
  ${HOME} ${ {"a": {"b": 1} } {{ answer_format }}
dispositions:
  C: 合作
  S: 自私
result: 总数 {{ pool }}
question: 第{{ round }}轮
"""
STUDY = """\
# Café
defaults:
  - 2
  - override /model: matcher
games: 3
game:
  multiplier: 1.5
pairings: cs, sc
wordings: [中文.yaml]
conditions: [no_name, rival]
labels:
  rival: ${rival} ${
slurm:
  time: 12:00:00
"""
SAVED = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "tabs": lambda text: text.replace("  ", "\t").replace("games: ", "games:\t").encode(),
    "some tabs": lambda text: text.replace("  $", "\t$").replace("  - over", "\t- over").encode(),
    "no-break space": lambda text: text.replace("games: ", "games:\xa0").replace("result: ", "result:\xa0").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "legacy comment": lambda text: text.encode().replace("é".encode(), "é".encode("cp1252")),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saved", SAVED)
def test_own_files_however_they_were_saved(tmp_path, saved):
    (tmp_path / "中文.yaml").write_bytes(SAVED[saved](WORDING))
    (tmp_path / "my study.yaml").write_bytes(SAVED[saved](STUDY))
    config = compose([f"study={tmp_path / 'my study.yaml'}"])
    assert (config.study, config.seats[0].id, config.games) == ("my study", "matcher", 3)
    assert (config.game.players, config.game.multiplier, config.pairings) == (2, 1.5, ["CS", "SC"])
    assert config.slurm.time == "12:00:00"
    assert Prompts(config).of(Cell("rival", "CS", "中文"), 1).system == (
        '你和${rival} ${玩游戏。自私\n${HOME} ${ {"a": {"b": 1} } {"contribution": <integer>}'
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("labels:\n  rival: 对手\n".encode("gbk"), "line 2: the text is not UTF-8"),
        (b"games: 1\ngames: 2\n", "line 2: games is set twice"),
        (b"gmes: 1\n", "unknown key gmes. Did you mean games?"),
        (b"game:\n  multiplier: 1,6\n", "with a point for decimals"),
        (b"labels:\n  x: {{ name }} two\n", "quote text that starts with a brace"),
        (b"", "holds no settings"),
        (b"#" * 1_000_001, "over the limit of 1 MB"),
        (b"game: 3\n", "mine.yaml: unknown game 3"),
        (b"study: 2\n", 'write `defaults: ["2"]`'),
        (b"hydra:\n  job: {chdir: true}\n", "hydra.job.chdir has no effect here"),
        (b"games: ???\n", "games=???"),
        (b"labels:\n  name: Player #2\n", "line 2: the text is cut at #"),
        (b"labels:\n  name: Model #{{ name }}\n", "line 2: the text is cut at #"),
        (b"model:\n  display_name: X\n", "clashes with the `model:` block"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_study_file_is_named(tmp_path, content, message):
    (tmp_path / "mine.yaml").write_bytes(content)
    with pytest.raises(UserError) as error:
        compose([f"study={tmp_path / 'mine.yaml'}", "model=matcher"])
    assert message in str(error.value)


def test_a_study_file_takes_dotted_keys_and_the_names_of_files_beside_it(tmp_path):
    (tmp_path / "garden.yaml").write_text(WORDING, encoding="utf-8")
    (tmp_path / "ours.yaml").write_text("id: weights\ndisplay_name: Ours #ours\n", encoding="utf-8")
    write_model(tmp_path / "weights")
    (tmp_path / "mine.yaml").write_text("game.rounds: 5\nmodel: ours\nwordings: [pool, garden]\n", encoding="utf-8")
    config = compose([f"study={tmp_path / 'mine'}"])
    assert (config.game.rounds, config.seats[0].name, config.wordings) == (5, "Ours", ["pool", "garden"])


def test_a_copy_of_a_built_in_study_is_that_study(tmp_path):
    (tmp_path / "copy.yaml").write_bytes((bundled("conf") / "study" / "1.yaml").read_bytes())
    assert compose([f"study={tmp_path / 'copy'}"]) == compose(["study=1"])


def test_a_config_dir_cannot_shadow_a_default(tmp_path):
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm" / "default.yaml").write_text("partition: gpu\n", encoding="utf-8")
    with pytest.raises(UserError, match="named like the built-in slurm default"):
        compose([], tmp_path)


def test_a_file_that_hides_a_later_built_in_is_named_and_may_build_on_it(cli):
    Path("screen.yaml").write_text("defaults: [screen]\nmodel: random\nwordings: pool\n", encoding="utf-8")
    assert "screen is your file" in cli.ok("plan", "+study=screen").err
    assert compose(["+study=screen"]).game.stop_after == 1


def test_the_command_line_beats_a_study_file(tmp_path):
    (tmp_path / "mine.yaml").write_text("model: matcher\ngames: 3\n", encoding="utf-8")
    config = compose([f"study={tmp_path / 'mine'}", "model=random", "games=4"])
    assert (config.seats[0].id, config.games) == ("random", 4)


def test_a_config_dir_adds_names_but_never_shadows_one(tmp_path):
    write_model(tmp_path / "model" / "weights")
    (tmp_path / "model" / "ours.yaml").write_text("id: ./weights\ndisplay_name: Ours\n", encoding="utf-8")
    model = compose(["model=ours"], tmp_path).seats[0]
    assert (model.id, model.name) == (str(tmp_path / "model" / "weights"), "Ours")
    (tmp_path / "model" / "llama4.yaml").write_text("id: a/b\n", encoding="utf-8")
    with pytest.raises(UserError, match="named like the built-in"):
        compose(["model=llama4"], tmp_path)


def test_a_run_folder_need_not_have_a_name_in_utf8(cli, no_report, monkeypatch):
    folder = Path("caf\udce9").absolute()
    folder.mkdir()
    monkeypatch.chdir(folder)
    cli.ok("model=random", "games=1", "game.rounds=1", "out=run")
    assert (folder / "run" / "decisions.parquet").is_file()


def test_only_the_users_own_labels_are_warned_of_where_they_are_not_played(cli):
    Path("few.yaml").write_text("defaults: [names]\nconditions: [name, other_name_1]\nlabels: {mine: Bob}")
    warnings = cli.ok("plan", "study=few.yaml", "model=random", "game.rounds=1").err
    assert [line.split()[1] for line in warnings.splitlines() if "has no effect" in line] == ["labels.mine"]
