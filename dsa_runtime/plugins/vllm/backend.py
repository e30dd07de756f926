"""The attention backend that takes the name FLASHMLA_SPARSE in vLLM's registry.

It is vLLM's own in all but one kernel call, which start-up replaces once it has compared the two.
"""

from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend, FlashMLASparseImpl


class SparseImpl(FlashMLASparseImpl):
    """The class in which `targets.ATTEND` is replaced, so that other subclasses of vLLM's stay as they are."""


class SparseBackend(FlashMLASparseBackend):
    """vLLM's backend, with our implementation class."""

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl
