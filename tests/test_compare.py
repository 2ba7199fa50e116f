import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from flux_steep.steep.compare import compare
from support import noise


@pytest.mark.parametrize("seed", range(5))
def test_figures_agree_with_scikit_image(seed):
    reference = noise(2, 20 + 29 * seed, 33, 3, seed=seed).cumsum(1).sigmoid()
    image = (reference + 0.3**seed * noise(*reference.shape, seed=99)).clamp(0, 1)
    pairs = list(zip(reference.numpy(), image.numpy(), strict=True))
    options = {"data_range": 1, "channel_axis": -1, "gaussian_weights": True, "use_sample_covariance": False}
    result = compare(reference, image)
    assert result.psnr == pytest.approx(
        sum(peak_signal_noise_ratio(*pair, data_range=1) for pair in pairs) / 2, abs=1e-3
    )
    assert result.ssim == pytest.approx(sum(structural_similarity(*pair, **options) for pair in pairs) / 2, abs=1e-4)


def test_identical_pictures_with_alpha_or_in_a_batch():
    picture = noise(1, 16, 16, 4).sigmoid()
    result = compare(picture, picture[..., :3].expand(3, -1, -1, -1))
    assert (result.psnr, round(result.ssim, 5), result.difference.max()) == (100, 1, 0)


@pytest.mark.parametrize(
    ("reference", "image", "words"),
    [
        (torch.zeros(1, 16, 32, 3), torch.zeros(1, 32, 16, 3), "reference is 32x16 and the image is 16x32"),
        (torch.zeros(2, 16, 16, 3), torch.zeros(3, 16, 16, 3), "2 references for 3 images"),
        (torch.zeros(1, 8, 8, 3), torch.zeros(1, 8, 8, 3), "at least 11x11"),
        (torch.zeros(1, 16, 16, 3), torch.full((1, 16, 16, 3), torch.nan), "NaN"),
    ],
)
def test_clear_errors(reference, image, words):
    with pytest.raises(ValueError, match=words):
        compare(reference, image)
