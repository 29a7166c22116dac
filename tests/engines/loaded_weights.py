"""An extension of vLLM's workers that tells how many bytes of weights each holds."""


class Scales:
    def weigh(self):
        return sum(parameter.nbytes for parameter in self.get_model().parameters())
