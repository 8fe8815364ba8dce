"""tare.sparse.temporal.TGN, beside PyG's step-by-step model with the same weights."""

import copy

import pytest
import torch
from pyg import StepByStep

from tare import TareError
from tare.sparse.temporal import TGN

NODES, BATCH = 60, 7


def model_and_events(count, features=3):
    torch.manual_seed(0)
    src, dst, *others = torch.randint(NODES, (4, count))
    t = torch.randint(1, 4, (count,)).cumsum(0)
    model = TGN(NODES, features, 6, 5, 8, neighbors=4, dropout=0).double()
    return model, [src, dst, t, torch.randn(count, features).double(), torch.stack(others, 1)]


def calls(model, events, first, end, size=BATCH, **options):
    for begin in range(first, end, size):
        *batch, others = (each[begin : min(begin + size, end)] for each in events)
        yield model(*batch, others.T, **options)


def test_training_and_then_many_steps_at_once_give_pygs_results():
    ours, events = model_and_events(1300)
    theirs = StepByStep(ours)
    results = []
    for model in (ours, theirs):
        optimiser, outputs = torch.optim.SGD(model.parameters(), 0.01), []
        for _ in range(2):
            model.reset_state()
            for out in calls(model, events, 0, 70):
                optimiser.zero_grad()
                out.sin().sum().backward()
                optimiser.step()
                outputs.append(out.detach())
        model.eval()
        options = {"size": 1200, "batch_size": BATCH} if model is ours else {}
        with torch.no_grad():
            outputs += [
                *calls(model, events, 70, 1260, **options),
                *calls(model, events, 1260, 1300),
            ]
        results.append(torch.cat(outputs, 1))
    torch.testing.assert_close(*results)


def test_no_prediction_sees_its_own_batch_or_a_later_one():
    model, events = model_and_events(70)
    changed = [each.clone() for each in events]
    changed[3][35:] += 1
    changed[1][42:] = 0
    same, other = (
        next(calls(copy.deepcopy(model).eval(), each, 0, 70, 70, batch_size=BATCH))
        for each in (events, changed)
    )
    torch.testing.assert_close(same[:, :42], other[:, :42], rtol=0, atol=1e-14)
    assert not same[0, 42:].allclose(other[0, 42:])


def test_a_copy_goes_on_from_where_the_stream_was_and_features_are_optional():
    model, (src, dst, t, _, _) = model_and_events(50, 0)
    with torch.inference_mode():
        model.eval()(src[:40].numpy(), dst[:40].tolist(), t[:40] / 2, batch_size=9)
    twin = copy.deepcopy(model).train()
    assert model(src[:0], dst[:0], t[:0]).shape == (2, 0, 8)
    torch.testing.assert_close(*(each(src[40:], dst[40:], t[40:]) for each in (model, twin)))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (2, 0, "event 1490 is at time 0, after one at"),
        (1, NODES, "event 1490 names node 60"),
        (4, -1, "names node -1"),
    ],
)
def test_bad_events_are_refused_before_any_is_taken_in(field, value, message):
    model, events = model_and_events(1500)
    expected = next(calls(copy.deepcopy(model.eval()), events, 0, 9))
    events[field][1490] = value
    with pytest.raises(TareError, match=message):
        next(calls(model, events, 0, 1500, 1500, batch_size=BATCH))
    assert next(calls(model, events, 0, 9)).equal(expected)
    with pytest.raises(TareError, match="sort the events"):
        next(calls(model, events, 0, 9))
    with pytest.raises(TareError, match="a call for each batch"):
        next(calls(model.train(), events, 9, 20, batch_size=2))
