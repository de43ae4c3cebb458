"""One contestant of offline_throughput.py. It responds to each request with updates per second."""

import numpy as np
from timing import RateMeter, repeat_call
from workers import serve_requests


def create_td3_trainer(path, **sizes):
    import td3

    agent = td3.TD3(dataset=path, preset="td3bc", **sizes)
    observation = agent.observation_space.sample()
    return lambda count: agent.learn(count).predict(observation)  # waits for the pending block


def create_d3rlpy_trainer(path, hidden_sizes, batch_size, torch_thread_count):
    import d3rlpy
    import torch

    torch.set_num_threads(torch_thread_count)
    dataset = d3rlpy.dataset.MDPDataset(**np.load(path))
    encoder = d3rlpy.models.VectorEncoderFactory(hidden_sizes)
    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    scaler.fit_with_transition_picker(dataset.episodes[:10], dataset.transition_picker)
    algorithm = d3rlpy.algos.TD3PlusBCConfig(
        batch_size=batch_size,
        actor_encoder_factory=encoder,
        critic_encoder_factory=encoder,
        observation_scaler=scaler,
    ).create()
    algorithm.build_with_dataset(dataset)
    # The body of d3rlpy's `fit`, without its logging.
    return repeat_call(lambda: algorithm.update(dataset.sample_transition_batch(batch_size)))


def serve_turns(**job):
    create_trainer = create_d3rlpy_trainer if "torch_thread_count" in job else create_td3_trainer
    meter = RateMeter(create_trainer(**job), multiple=64)
    seconds = yield None
    while True:
        seconds = yield meter(seconds)


if __name__ == "__main__":
    serve_requests(serve_turns)
