import io

import jax
import numpy as np
import pytest
import scipy.ndimage
from numpy.testing import assert_allclose
from PIL import Image

import dialac_jax as dx
from dialac_jax import perceptual
from tests.support import (
    FIXTURES,
    KEY,
    always,
    fixture_states,
    linear,
    lpips_weights,
    reference,
    torch_save,
)

Q = always(0, 2)


@pytest.fixture(scope="module")
def frames():
    return dx.rollout(
        always(3, 18), "Seaquest", episodes=1, max_steps=120, keep_obs=True, measure=None
    ).obs[0][-1]


@pytest.mark.parametrize("sigma", [0, 0.5, 2.3])
def test_gaussian_blur_matches_scipy(frames, sigma):
    expected = scipy.ndimage.gaussian_filter(frames / 255, (0, sigma, sigma))
    assert_allclose(dx.shifts.blur(sigma)(KEY, Q, frames).obs, expected, atol=1e-6)


@pytest.mark.parametrize("size", [1, 3, 5])
def test_median_blur_matches_scipy(size):
    image = fixture_states()[0, :2, :20, :30]
    expected = scipy.ndimage.median_filter(image / 255, (1, size, size))
    assert_allclose(
        dx.shifts.blur(kind="median", size=size)(KEY, Q, image).obs, expected, atol=1e-6
    )


@pytest.mark.parametrize("quality", [20, 50, 85])
def test_dct_agrees_with_a_jpeg_codec(frames, quality):
    Image.fromarray(frames[0]).save(file := io.BytesIO(), "JPEG", quality=quality)
    decoded = np.asarray(Image.open(file), float)
    error = np.abs(
        np.asarray(dx.shifts.dct(quality, uint8=True)(KEY, Q, frames).obs[0]) * 255 - decoded
    )
    # The codec's integer transform rounds a few coefficients the other way.
    assert np.mean(error <= 1.001) > 0.97
    assert error.mean() < 0.15 * np.abs(decoded - frames[0]).mean()


def test_brightness_contrast_clips_rounds_and_reports():
    image, q_fn = np.array([[0, 100, 250]], np.uint8), linear([[0, 0, 0], [0, 1, 0]], [0.41, 0])
    out = dx.shifts.brightness_contrast(uint8=True)(KEY, q_fn, image)
    assert_allclose(out.obs * 255, [[5, 110, 255]], atol=1e-4)
    assert_allclose(np.array([out.l1, out.linf]) * 255, [20, 10], rtol=1e-5)
    assert out.flipped


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_noise_has_its_norm_and_follows_its_key(norm):
    shift, image = dx.shifts.noise(0.02, norm=norm), np.full((2, 8, 8), 0.5, np.float32)
    out = shift(KEY, Q, image)
    assert_allclose(getattr(out, norm), 0.02, rtol=1e-3)
    assert not np.array_equal(out.obs, shift(jax.random.key(1), Q, image).obs)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: dx.shifts.blur()(KEY, Q, np.zeros(4)), "needs an image"),
        (lambda: dx.shifts.noise()(KEY, Q, np.zeros(4)), "no default"),
        (lambda: dx.shifts.blur()(KEY, Q, np.full((4, 4), 9.0)), "0 to 1"),
        (lambda: dx.shifts.mask(np.full((4, 4), 2.55))(KEY, Q, np.zeros((4, 4))), "scale=1/255"),
        (lambda: dx.shifts.mask(np.zeros((3, 3)))(KEY, Q, np.zeros((4, 4))), "does not fit"),
        (lambda: dx.shifts.dct(0), "from 1 to 100"),
        (lambda: dx.shifts.blur(kind="gausian"), "gaussian"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(dx.DialacError, match=message):
        attempt()


@pytest.mark.slow
def test_a_published_mask_ruins_pong():
    mask = dx.shifts.mask(np.load(reference("ad3/Pong-mask-osfwu.npy")), scale=1 / 255)
    trace = dx.rollout(
        dx.load_policy(reference("ad3/Pong.pt"), activation="relu"),
        "Pong",
        episodes=2,
        perturbation=mask,
        measure=None,
    )
    assert trace.scores.mean() <= -20


def test_lpips_matches_its_package_and_bounds_a_search(tmp_path, frames):
    with pytest.raises(dx.DialacError, match=r"alex\.pth"):
        perceptual.load_lpips(tmp_path)
    for weights, name in zip(
        lpips_weights(), (perceptual.BACKBONE_FILE, perceptual.WEIGHTS_FILE), strict=True
    ):
        torch_save(weights, tmp_path / name)
    lpips, (first, second) = perceptual.load_lpips(tmp_path), fixture_states()
    ours = [lpips(first, second), lpips(first, first / 255 * 0.9)]
    assert_allclose(ours, np.load(FIXTURES / "expected.npz")["lpips"], rtol=1e-4)
    with pytest.raises(dx.DialacError, match="0 to 1"):
        lpips(first / 127.5 - 1, second)

    sigmas = [0.3, 0.5, 1.0, 2.0]
    bound = 1.001 * float(lpips(frames, dx.shifts.blur(1.0)(KEY, Q, frames).obs))
    assert perceptual.strongest_within(bound, dx.shifts.blur, sigmas, lpips, Q, frames[None]) == 1.0
    assert (
        perceptual.strongest_within(0, dx.shifts.blur, sigmas[-1:], lpips, Q, frames[None]) is None
    )
