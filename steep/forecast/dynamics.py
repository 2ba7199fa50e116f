"""What is forecast, and how the sampler carries it into the latent. A step makes `kept * x + gain * denoised`."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Dynamics:
    """The forecast value gives `denoised = slope * x + scale * value`.

    That value is the velocity, or the denoised latent itself where fresh noise would be taken for picture.
    """

    noisy: bool

    @property
    def slope(self) -> float:
        return 0.0 if self.noisy else 1.0

    def scale(self, sigma: float) -> float:
        return 1.0 if self.noisy else -sigma

    def value(self, x: Tensor, denoised: Tensor, sigma: float) -> Tensor:
        return denoised.sub(x, alpha=self.slope).div_(self.scale(sigma))

    def kept(self, sigma: float, later: float) -> float:
        return (later / sigma) ** 2 * (1 - sigma) / (1 - later) if self.noisy else later / sigma

    def gain(self, sigma: float, later: float) -> float:
        return 1 - later - self.kept(sigma, later) * (1 - sigma)
