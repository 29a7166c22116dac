"""An extension of vLLM's workers that tells how many bytes of weights each holds."""


class Scales:
    def weigh(self):
        model = self.get_model()
        return sum(parameter.nbytes for parameter in model.parameters()) + sum(map(_packed_bytes, model.modules()))


def _packed_bytes(layer):
    """On a CPU with AVX-512, vLLM hands a linear layer's matrix to its kernel and leaves the parameter empty."""
    if not hasattr(layer, "input_size_per_partition") or layer.weight.numel():
        return 0
    return layer.input_size_per_partition * layer.output_size_per_partition * layer.weight.element_size()
