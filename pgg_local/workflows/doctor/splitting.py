"""The check of whether a model can be split over its GPUs."""

from collections.abc import Iterator, Mapping
from typing import Any

from pgg_local.config.model import Model
from pgg_local.engines.files import hub
from pgg_local.workflows.doctor.diagnosis import Diagnosis


def split(model: Model) -> Iterator[Diagnosis]:
    """Whether vLLM can split a model's layers evenly over its GPUs, which it finds out only when it loads."""
    stages = model.engine_args.get("pipeline_parallel_size", 1)
    parts = model.gpu_count // stages
    if parts < 2 or model.url:
        return
    config = hub.read_config(hub.description_folder(model), model)
    whole_experts = bool(model.engine_args.get("enable_expert_parallel"))
    obstacle = _obstacle(config, parts, whole_experts)
    if not obstacle:
        yield Diagnosis("split", "ok", f"the config of {model.id} allows {model.gpu_count} GPUs")
        return
    fewer = max((count for count in range(2, parts) if not _obstacle(config, count, whole_experts)), default=1)
    fix = f"Set its gpus to {fewer * stages}"
    if not _obstacle(config, parts, whole_experts=True):
        fix += ", or its engine_args.enable_expert_parallel to true"
    yield Diagnosis("split", "failed", f"{model.id} cannot be split over {model.gpu_count} GPUs: {obstacle}. {fix}.")


def _obstacle(config: Mapping[str, Any], parts: int, whole_experts: bool) -> str | None:
    """What keeps each layer from being cut into `parts`. With `whole_experts`, the experts are dealt out uncut."""

    def size(*names: str) -> int:
        """The first of these sizes that the config gives, or else 0, which any number divides."""
        return next((config[name] for name in names if isinstance(config.get(name), int) and config[name]), 0)

    heads, key_heads = size("num_attention_heads", "n_head"), size("num_key_value_heads")
    if heads % parts:
        return f"its {heads} attention heads do not divide by {parts}"
    # Fewer key heads than GPUs are copied. Latent attention has one, whatever the config says.
    if key_heads % parts and parts % key_heads and not config.get("kv_lora_rank"):
        return f"its {key_heads} key and value heads can be neither divided among {parts} nor copied evenly"
    widths = {"attention layers": size("num_attention_heads") * size("v_head_dim", "head_dim")}
    has_experts = size("num_experts", "num_local_experts", "n_routed_experts") > 1
    if not has_experts or config.get("first_k_dense_replace") or config.get("mlp_only_layers"):
        widths["feed-forward layers"] = size("intermediate_size")
    if has_experts and not whole_experts:
        widths["experts"] = size("moe_intermediate_size", "intermediate_size")
    block = _fp8_block(config)
    for name, width in widths.items():
        if width % parts:
            return f"its {name} are {width:,} wide, which does not divide by {parts}"
        if width // parts % block:
            return f"its {name} are {width:,} wide, and parts of {width // parts:,} would cut its FP8 blocks of {block}"
    return None


def _fp8_block(config: Mapping[str, Any]) -> int:
    """The side of the blocks of weights that share a scale, in either format that has them. 1 if there are none."""
    try:
        settings = config.get("quantization_config") or {}
        groups = (settings.get("config_groups") or {}).values()
        shapes = [settings.get("weight_block_size"), *(group["weights"].get("block_structure") for group in groups)]
        return max([1, *(int(side) for shape in shapes if isinstance(shape, list) for side in shape)])
    except (AttributeError, LookupError, TypeError, ValueError):  # Some other format.
        return 1
