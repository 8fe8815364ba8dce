"""tare.iterate beside a plain loop, whose bits it must give."""

import json
import os
import random

import pytest
import torch
from torch.nn import functional

import tare
from tare.cli.bench_stencil import diffusion
from tare.cli.commands import invoke
from tare.torch import explain

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def looped(step, field, steps):
    field = field.clone() if torch.is_tensor(field) else [each.clone() for each in field]
    for _ in range(steps):
        field = step(field)
    return field


def check(step, field, steps=7, is_stencil=True, tolerance=0, **options):
    before = looped(None, field, 0)
    with explain() as plan:
        found = tare.iterate(step, field, steps, **options)
    expected = looped(step, field, steps)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    torch.testing.assert_close(field, before, rtol=0, atol=0, equal_nan=True)
    assert (len(plan.steps) == len(plan.kernels) == 1) == is_stencil, plan
    return plan


def random_stencil(seed):
    """Several fields and coefficients, with a border of one kind or another along each axis."""
    rng = random.Random(seed)
    rank, reach = rng.randint(1, 3), rng.randint(1, 3)
    shape = [rng.randint(2 * reach + 1, [0, 3000, 200, 45][rank]) for _ in range(rank)]
    dtype = rng.choice([torch.float32, torch.float32, torch.float64])
    fields = tuple(torch.randn(shape, dtype=dtype) for _ in range(rng.randint(1, 3)))
    borders = [rng.choice(["roll", "circular", "zero", "fixed"]) for _ in shape]
    inner = tuple(slice(reach, -reach) if border == "fixed" else slice(None) for border in borders)
    profile = [rng.choice([1, side]) for side in shape]
    factors = [0.3, -0.2, *(torch.rand(each, dtype=dtype) / 3 for each in (shape, profile, []))]
    mask = torch.rand(shape) < rng.choice([0, 0.1])

    def tap():
        shifts = [rng.randint(-reach, reach) * (rng.random() < 0.6) for _ in shape]
        return rng.randrange(len(fields)), shifts, rng.choice(factors)

    taps = [[tap() for _ in range(rng.randint(2, 5))] for _ in fields]
    remembers = len(fields) > 1 and rng.random() < 0.5

    def shifted(u, shifts):
        for axis, (border, shift) in enumerate(zip(borders, shifts, strict=True)):
            amounts = [0, 0] * (rank - 1 - axis) + [reach, reach] + [0, 0] * axis
            if border == "roll":
                u = u.roll(shift, axis)
            elif shift:
                padded = functional.pad(
                    u[None], amounts, "circular" if border == "circular" else "constant"
                )[0]
                u = padded.narrow(axis, reach + shift, shape[axis])
        return u

    def step(old):
        new = [u.clone() for u in old]
        for u, own in zip(new, taps, strict=True):
            total = sum(shifted(old[field], shifts) * factor for field, shifts, factor in own)
            u[inner] = total.masked_fill(mask, 1)[inner]
        return (*new[:-1], old[0]) if remembers else tuple(new)

    return step, fields, rng.randint(1, 12)


@pytest.mark.parametrize("seed", range(300 if os.getenv("TARE_LARGE_TESTS") else 5))
def test_random_stencils(seed):
    check(*random_stencil(seed))


@pytest.mark.parametrize("device", DEVICES)
def test_a_large_grid_takes_several_steps_in_a_pass(device):
    u = torch.randn(70, 150, 203, device=device)
    u[30, 70, 100] = torch.nan
    (kernel,) = check(diffusion(1), u, steps=11).kernels
    assert kernel.read_bytes + kernel.written_bytes < 11 * u.nbytes


def test_two_fields_with_a_coefficient_take_turns_in_tiles():
    def step(fields):
        u, v = fields
        return u.roll(2, 1) * speed - v.roll(-1, 0) / 2, (
            v.roll(-1, 1) + u.roll((2, 1), (0, 2))
        ) / 2

    speed = torch.rand(30, 200, 150)
    check(step, tuple(torch.randn(2, 30, 200, 150)))


def test_a_results_pages_serve_again_only_once_nothing_uses_them():
    u = torch.ones(2100, 2100)
    view = tare.iterate(lambda u: u + 1, u, 2)[5]
    addresses = [tare.iterate(lambda u: u + 1, u, 3).data_ptr() for _ in range(8)]
    assert len(set(addresses)) <= 4
    assert view.eq(3).all()


def test_tuning_changes_no_bit():
    check(diffusion(1), torch.randn(300, 500), tune=True)


def test_stages_and_stacked_fields_are_fused():
    def leapfrog(fields):
        electric, magnetic = fields
        magnetic[:-1] += 0.5 * (electric[1:] - electric[:-1])
        electric[1:] += 0.5 * (magnetic[1:] - magnetic[:-1])
        electric[0] = electric[1]
        return fields

    check(leapfrog, torch.randn(2, 40, 20, 30))


def test_a_convolution_is_a_stencil():
    weight = torch.rand(1, 1, 3, 3) / 5
    check(
        lambda u: functional.conv2d(u, weight, padding=1), torch.randn(1, 1, 40, 50), tolerance=1e-5
    )


def test_each_call_sees_the_variables_as_they_are():
    def step(u, v):
        return u + rate * scale.item() * speed * v.roll(1), u

    u, v = torch.randn(2, 99)
    for rate, scale, speed in [(0.1, torch.ones(()), u), (0.1, torch.ones(()), v), (0.2, u[0], v)]:  # noqa: B007
        expected = looped(lambda fields: step(*fields), (u, v), 3)
        torch.testing.assert_close(tare.iterate(step, (u, v), 3), expected, rtol=0, atol=0)


def test_other_steps_run_one_at_a_time():
    u = torch.rand(20, 20)
    plan = check(lambda u: (u.t() @ u) / (u.amax() * 20), u, 3, is_stencil=False, tolerance=1e-5)
    assert plan.kernels
    with pytest.warns(UserWarning, match="depends on the values"):
        check(lambda u: u / 2 if u.max() > 0.3 else u, u, is_stencil=False)


def test_gradients_reach_what_the_step_reads():
    rate = torch.tensor(0.5, requires_grad=True)
    tare.iterate(lambda u: u * (rate * 1), torch.ones(9), 3).sum().backward()
    assert rate.grad == 9 * 3 * 0.5**2


def test_mistakes_are_named():
    u, count = torch.ones(9), iter(range(9))
    for call, words in [
        (lambda: tare.iterate(lambda u: u[1:], u), r"returns torch.float32 \[8\] on cpu; expected"),
        (lambda: tare.iterate(lambda u: u, u, -1), "steps must be"),
        (lambda: tare.iterate(lambda u: u, u.numpy()), "not ndarray"),
        (lambda: tare.iterate(lambda u: u + next(count), u), "something else each time"),
    ]:
        with pytest.raises(tare.TareError, match=words):
            call()


def test_the_command_times_a_stencil(capsys):
    assert invoke(["bench", "stencil", "300x500", "--device", "cpu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["points"], report["equals_pytorch"]) == (5, True)
