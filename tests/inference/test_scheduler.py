"""The scheduler against a simulated model, which rebuilds each token's prefix from the cache and from its state."""

from random import Random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from searchtune.inference.request import Request
from searchtune.inference.scheduler import Scheduler
from searchtune.types import SampleRequest

MAX_LENGTH, STOP_ID = 40, 3


def sample_token(prefix, uniform):
    return hash(prefix) % 3 if uniform < 0.8 else int(uniform * 1000) % 4


def generate_reference(parameters):
    token_ids = tuple(parameters.prompt)
    for uniform in Request(parameters).generate_uniforms(parameters.max_tokens).astype(np.float32):
        token_ids += (sample_token(token_ids, uniform),)
        if token_ids[-1] == STOP_ID:
            break
    return token_ids


class SimulatedModel:
    """Reads only what a runner would: its copy of the slot table, the cached tokens, and the state rows."""

    def __init__(self, is_recurrent):
        self.table, self.cached = {}, {}
        self.states = {0: ()}
        self.is_recurrent = is_recurrent

    def execute_model(self, batch):
        token_ids, positions, slots, rows = batch.tokens.tolist()
        assert len(set(slots)) == len(slots)
        self.table.update(batch.table_updates.T.tolist())
        self.cached.update(zip(slots, token_ids, strict=True))
        prefixes = [
            tuple(self.cached[self.table[row * MAX_LENGTH + index]] for index in range(position + 1))
            for row, position in zip(rows, positions, strict=True)
        ]
        if self.is_recurrent:
            assert set(batch.steps[0]) == set(range(len(slots)))
            assert set(batch.steps[2]) & set(batch.steps[3]) <= {0}
            state = ()
            for token, offset, source, target in batch.steps.T.tolist():
                state = (*(state if offset else self.states[source]), token_ids[token])
                assert state == prefixes[token]
                if target:
                    self.states[target] = state
        assert all(batch.logit_indices < batch.logit_count)
        samples = zip(batch.logit_indices, batch.uniforms, strict=True)
        return np.array([sample_token(prefixes[index], uniform) for index, uniform in samples], np.int64)


@settings(max_examples=300)
@given(st.integers(0, 10**6))
def test_outputs_are_independent_of_arrivals_cancellations_and_evictions(seed):
    rng = Random(seed)
    sizes = rng.choice([MAX_LENGTH, 60, 500]), rng.choice([0, 0, 2, 5, 40])
    scheduler = Scheduler(rng.randint(1, 6), MAX_LENGTH, rng.randint(1, 50), {STOP_ID})
    scheduler.reset_cache(*sizes)
    model = SimulatedModel(sizes[1] > 0)
    prompts, unfinished = [[]], []
    remaining_arrivals = 12
    for _ in range(3000):
        while remaining_arrivals and (not unfinished or rng.random() < 0.4):
            prompt = (rng.choice(prompts) + rng.choices(range(3), k=rng.choice([0, 1, 9])))[:30] or [0]
            parameters = SampleRequest(prompt, rng.randint(1, 10), 1.0, rng.randrange(3))
            expected = list(generate_reference(parameters))
            prompts += [prompt, expected]
            draft_token_ids = [[*expected[len(prompt) :][: rng.randint(1, 9)], 1, 1]] * rng.randrange(2)
            unfinished.append(
                Request(SampleRequest(prompt, parameters.max_tokens, 1.0, parameters.seed, draft_token_ids))
            )
            scheduler.add_request(unfinished[-1])
            remaining_arrivals -= 1
        if not unfinished:
            break
        batch = scheduler.schedule()
        token_ids = model.execute_model(batch)
        for request in scheduler.update(batch, token_ids, np.zeros(len(token_ids), np.float32)):
            scheduler.remove_request(request)
            unfinished.remove(request)
            assert tuple(request.token_ids) == generate_reference(request.parameters)
        if unfinished and rng.random() < 0.02:
            scheduler.remove_request(unfinished.pop(rng.randrange(len(unfinished))))
        if rng.random() < 0.01:  # a weight update
            scheduler.reset_cache(*sizes)
            model.cached, model.states = {}, {0: ()}
    assert not unfinished
    assert scheduler.cache.available == sizes[0]


def test_uniforms_equal_the_seeded_python_generator():
    rng = Random(2**63 + 5)
    uniforms = Request(SampleRequest([1], 50, 1.0, 2**63 + 5)).generate_uniforms(50)
    assert np.allclose(uniforms, [rng.random() for _ in range(50)], rtol=0, atol=1e-7)
