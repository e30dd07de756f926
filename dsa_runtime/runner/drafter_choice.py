"""Settles the setting `spec` against a model's files: which drafter runs, and with what sizes."""

from contextlib import suppress
from dataclasses import replace

from dsa_runtime.config.settings import Settings
from dsa_runtime.config.speculative import SpeculativeConfig, resolve_block_drafting, resolve_mtp_drafting
from dsa_runtime.errors import DsaError
from dsa_runtime.runner.machine import find_device
from dsa_runtime.weights.dspark import with_dspark
from dsa_runtime.weights.files import INDEX, Source
from dsa_runtime.weights.shards import BadShard, stores_mtp


def choose_drafter(settings: Settings, source: Source, trust_config: bool = False) -> tuple[Source, SpeculativeConfig]:
    """The source with the drafter's layers added, and the sizes of a round.

    Unless config.json is trusted, the checkpoint's tensors say whether it has an MTP layer.
    """
    spec = settings.spec
    is_random = settings.model.weights == "random"
    if spec.method == "tree" and source.shapes.has_state:
        raise DsaError("spec=tree needs a state for each branch, and recurrent layers keep one. Use spec=mtp.")
    if spec.method == "dspark":
        source = with_dspark(source, spec.path, spec.revision, is_random)
        assert source.shapes.drafter is not None
        on_gpu = find_device(settings).type != "cpu"
        return source, resolve_block_drafting(spec, source.shapes.drafter.block, on_gpu)

    names_mtp = spec.method != "none" and bool(source.shapes.mtp_layers)
    has_mtp = names_mtp and (trust_config or is_random or stores_mtp(source))
    speculative = resolve_mtp_drafting(spec, has_mtp)
    return replace(source, shapes=replace(source.shapes, uses_mtp=speculative.uses_mtp)), speculative


def choose_likely_drafter(settings: Settings, source: Source) -> tuple[Source, SpeculativeConfig]:
    """As `choose_drafter`, for tools that must go on where the shards are absent, or only half there."""
    folder = source.folder
    if folder is not None and ((folder / INDEX).exists() or any(folder.glob("[!.]*.safetensors"))):
        with suppress(BadShard):
            return choose_drafter(settings, source)
    return choose_drafter(settings, source, trust_config=True)
