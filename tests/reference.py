"""TD3 and its variants in float64 NumPy, from the papers and not from the library's code.

Gradients are central differences, so they are independent of any automatic differentiation.
A network is a flat list of arrays: kernel, bias, kernel, bias, ... Symbols are those of the papers.
"""

import copy

import numpy as np


def relu(x):
    return np.maximum(x, 0)


def elu(x):
    return np.where(x > 0, x, np.exp(np.minimum(x, 0)) - 1)


def apply_avg_l1_norm(x):
    return x / np.abs(x).mean(axis=1, keepdims=True)


def apply_mlp(weights, x, activation):
    for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = activation(x @ kernel + bias)
    return x @ weights[-2] + weights[-1]


def add_smoothing_noise(action, noise, config):
    limit = config.target_noise_clip
    return np.clip(action + np.clip(config.target_policy_noise * noise, -limit, limit), -1, 1)


class Adam:
    """Kingma and Ba 2015, in the order of computation that ends their section 2."""

    def __init__(self, weights, learning_rate, weight_decay=0.0):
        self.weights, self.learning_rate, self.t = weights, learning_rate, 0
        self.weight_decay = weight_decay  # decoupled (Loshchilov and Hutter 2019)
        self.m, self.v = ([np.zeros_like(weight) for weight in weights] for _ in range(2))

    def apply_step(self, compute_loss, h=1e-6):
        gradients = [np.zeros_like(weight) for weight in self.weights]
        for weight, gradient in zip(self.weights, gradients, strict=True):
            for index in np.ndindex(weight.shape):
                value = weight[index]
                weight[index] = value + h
                upper_loss = compute_loss()
                weight[index] = value - h
                gradient[index] = (upper_loss - compute_loss()) / (2 * h)
                weight[index] = value
        self.t += 1
        step_size = self.learning_rate * np.sqrt(1 - 0.999**self.t) / (1 - 0.9**self.t)
        for weight, g, m, v in zip(self.weights, gradients, self.m, self.v, strict=True):
            m[:] = 0.9 * m + 0.1 * g
            v[:] = 0.999 * v + 0.001 * g * g
            weight *= 1 - self.learning_rate * self.weight_decay
            weight -= step_size * m / (np.sqrt(v) + 1e-8)


class TD3:
    """Fujimoto, van Hoof and Meger 2018, algorithm 1, with updates counted from 0."""

    def __init__(self, actor, critics, config):
        self.actor, self.critics, self.config, self.t = actor, critics, config, 0
        self.actor_target, self.critic_targets = copy.deepcopy((actor, critics))
        self.actor_optimizer = Adam(actor, config.actor_lr)
        self.critic_optimizers = [Adam(critic, config.critic_lr) for critic in critics]

    @staticmethod
    def pi(actor, s):
        return np.tanh(apply_mlp(actor, s, relu))

    @staticmethod
    def q(critic, s, a):
        return apply_mlp(critic, np.hstack([s, a]), relu)[:, 0]

    def compute_policy_values(self, s):
        return self.q(self.critics[0], s, self.pi(self.actor, s))

    def compute_next_values(self, s2, a2):
        return np.min([self.q(critic, s2, a2) for critic in self.critic_targets], 0)

    def update_actor(self, s, a):
        self.actor_optimizer.apply_step(lambda: -self.compute_policy_values(s).mean())

    def apply_update(self, s, a, r, discount, s2, noises):
        config, next_values = self.config, []
        for noise in noises:
            a2 = add_smoothing_noise(self.pi(self.actor_target, s2), noise, config)
            next_values.append(self.compute_next_values(s2, a2))
        y = r + discount * np.mean(next_values, axis=0)
        for critic, optimizer in zip(self.critics, self.critic_optimizers, strict=True):
            optimizer.apply_step(lambda critic=critic: np.mean((y - self.q(critic, s, a)) ** 2))
        if self.t % config.policy_delay == 0:
            self.update_actor(s, a)
            targets = [self.actor_target, *self.critic_targets]
            for network, target in zip([self.actor, *self.critics], targets, strict=True):
                for theta, theta_target in zip(network, target, strict=True):
                    theta_target[:] = config.tau * theta + (1 - config.tau) * theta_target
        self.t += 1


class TD3BC(TD3):
    """Fujimoto and Gu 2021: TD3 on normalized states, with the actor loss of their equation 3."""

    alpha = 2.5

    def update_actor(self, s, a):
        q_weight = self.alpha / np.abs(self.compute_policy_values(s)).mean()  # not differentiated

        def compute_loss():
            cloning_loss = np.mean((self.pi(self.actor, s) - a) ** 2)
            return cloning_loss - q_weight * self.compute_policy_values(s).mean()

        self.actor_optimizer.apply_step(compute_loss)


class ReBRAC(TD3):
    """Tarasov et al. 2023, equations 3 and 4. Set `logged_a2` to â′ before each update."""

    @staticmethod
    def q(critic, s, a):
        def normalize(x):
            return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)

        return apply_mlp(critic, np.hstack([s, a]), lambda x: normalize(relu(x)))[:, 0]

    def compute_policy_values(self, s):
        return np.min([self.q(critic, s, self.pi(self.actor, s)) for critic in self.critics], 0)

    def compute_next_values(self, s2, a2):
        penalty = self.config.critic_cloning * np.sum((a2 - self.logged_a2) ** 2, axis=1)
        return super().compute_next_values(s2, a2) - penalty

    def update_actor(self, s, a):
        q_weight = 1 / np.abs(self.compute_policy_values(s)).mean()  # not differentiated

        def compute_loss():
            penalty = self.config.cloning * np.sum((self.pi(self.actor, s) - a) ** 2, axis=1)
            return np.mean(penalty - q_weight * self.compute_policy_values(s))

        self.actor_optimizer.apply_step(compute_loss)


class OfflineTD3(TD3BC):
    """The `offline` preset: TD3+BC with LayerNorm, the minimum critic and bounded targets."""

    limits = ()

    def q(self, critic, s, a):
        x = np.hstack([s, self.config.action_gain * a]) @ critic[0] + critic[1]
        x = relu((x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5))
        return self.config.value_gain * apply_mlp(critic[2:], x, relu)[:, 0]

    compute_policy_values = ReBRAC.compute_policy_values

    def compute_next_values(self, s2, a2):
        return np.clip(super().compute_next_values(s2, a2), min(self.limits), max(self.limits))

    def apply_update(self, s, a, r, discount, s2, noises):
        self.alpha, self.limits = 1 / self.config.cloning, [*self.limits, *r / (1 - discount)]
        super().apply_update(s, a, r, discount, s2, noises)


class DefaultTD3(TD3):
    """The `default` preset without an embedding. A critic has two hidden layers.

    With batch normalization, its hidden biases are constant.
    """

    def __init__(self, actor, critics, config):
        super().__init__(actor, critics, config)
        constant_indices = (1, 3) if config.batch_norm else ()
        parameters = [w for c in critics for i, w in enumerate(c) if i not in constant_indices]
        self.critic_optimizer = Adam(parameters, config.critic_lr)

    def run_critic(self, critic, s, a, statistics=None):
        """Return Q and the batch statistics. Given `statistics`, normalize with those."""
        x, batch_statistics = np.hstack([s, self.config.action_gain * a]), []
        for depth in range(2):
            x = x @ critic[2 * depth] + critic[2 * depth + 1]
            if self.config.batch_norm:
                batch_statistics.append((x.mean(0), x.var(0)))
                mean, variance = (statistics or batch_statistics)[depth]
                x = (x - mean) / np.sqrt(variance + 1e-5)
            elif depth == 0:
                x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
            x = relu(x)
        return self.config.value_gain * (x @ critic[4] + critic[5])[:, 0], batch_statistics

    def apply_update(self, s, a, r, discount, s2, noises):
        config, n, alpha = self.config, len(s), self.config.priority_exponent
        a2 = add_smoothing_noise(self.pi(self.actor_target, s2), noises[0], config)
        joint = np.vstack([s, s2]), np.vstack([a, a2])
        y = r + discount * np.min(
            [self.run_critic(c, *joint)[0][n:] for c in self.critic_targets], 0
        )
        statistics = [self.run_critic(critic, *joint)[1] for critic in self.critics]

        def compute_errors():
            return np.abs([self.run_critic(critic, *joint)[0][:n] - y for critic in self.critics])

        mean_priority = np.mean(np.maximum(compute_errors().max(0), 1) ** alpha)

        def compute_pal_loss():  # Fujimoto, Meger and Precup 2020, equation 10
            errors = compute_errors()
            losses = np.where(errors <= 1, errors**2 / 2, errors ** (1 + alpha) / (1 + alpha))
            return losses.mean(1).sum() / mean_priority

        def compute_actor_loss():
            u = apply_mlp(self.actor, s, relu)
            pairs = zip(self.critics, statistics, strict=True)
            action = np.tanh(u) + config.actor_loss_noise * noises[0]
            q = np.mean([self.run_critic(critic, s, action, x)[0] for critic, x in pairs])
            saturation = config.saturation_penalty * np.mean(relu(np.abs(u) - 2.5) ** 2)
            return config.pre_tanh_penalty * np.mean(u**2) + saturation - q

        self.critic_optimizer.apply_step(compute_pal_loss)
        if config.batch_norm:
            for kernel in (critic[index] for critic in self.critics for index in (0, 2)):
                kernel /= np.linalg.norm(kernel, axis=0)
        if self.t % config.policy_delay == 0:
            self.actor_optimizer.apply_step(compute_actor_loss)
        if self.t % config.sync_every == 0:
            self.actor_target, self.critic_targets = copy.deepcopy((self.actor, self.critics))
        self.t += 1


class FastTD3(TD3):
    """Seo et al. 2025: categorical critics, AdamW, and no target actor."""

    def __init__(self, actor, critics, config):
        super().__init__(actor, critics, config)
        self.z = np.linspace(-config.value_limit, config.value_limit, config.n_atoms)
        for optimizer in (self.actor_optimizer, *self.critic_optimizers):
            optimizer.weight_decay = config.weight_decay

    @staticmethod
    def p(critic, s, a):
        weights = np.exp(apply_mlp(critic, np.hstack([s, a]), relu))
        return weights / weights.sum(1, keepdims=True)

    def project(self, p, r, discount):
        """Bellemare, Dabney and Munos 2017, algorithm 1."""
        z, m = self.z, np.zeros_like(p)
        for row, j in np.ndindex(p.shape):
            b = (np.clip(r[row] + discount[row] * z[j], z[0], z[-1]) - z[0]) / (z[1] - z[0])
            lower = min(int(b), len(z) - 2)
            m[row, lower] += p[row, j] * (lower + 1 - b)
            m[row, lower + 1] += p[row, j] * (b - lower)
        return m

    def compute_policy_values(self, s):
        return np.min([self.p(c, s, self.pi(self.actor, s)) @ self.z for c in self.critics], 0)

    def apply_update(self, s, a, r, discount, s2, noises):
        config = self.config
        a2 = add_smoothing_noise(self.pi(self.actor, s2), noises[0], config)
        m1, m2 = (self.project(self.p(c, s2, a2), r, discount) for c in self.critic_targets)
        m = np.where((m1 @ self.z < m2 @ self.z)[:, None], m1, m2)
        for critic, optimizer in zip(self.critics, self.critic_optimizers, strict=True):
            optimizer.apply_step(lambda c=critic: -np.sum(m * np.log(self.p(c, s, a)), 1).mean())
        if self.t % config.policy_delay == 0:
            self.update_actor(s, a)
        for critic, target in zip(self.critics, self.critic_targets, strict=True):
            for theta, theta_target in zip(critic, target, strict=True):
                theta_target[:] = config.tau * theta + (1 - config.tau) * theta_target
        self.t += 1


class TD7:
    """Fujimoto et al. 2023, algorithm 3. An encoder is the six arrays of f, then those of g."""

    def __init__(self, actor, critics, encoder, config):
        self.actor, self.critics, self.encoder = actor, critics, encoder
        self.actor_target, self.critic_targets = copy.deepcopy((actor, critics))
        self.fixed_encoder = copy.deepcopy(encoder)
        self.fixed_encoder_target = copy.deepcopy(encoder)
        self.actor_optimizer = Adam(actor, config.actor_lr)
        self.encoder_optimizer = Adam(encoder, config.critic_lr)
        self.critic_optimizers = [Adam(critic, config.critic_lr) for critic in critics]
        self.config, self.t, self.td_targets, self.clip_range = config, 0, [], (0, 0)

    @staticmethod
    def f(encoder, s):
        return apply_avg_l1_norm(apply_mlp(encoder[:6], s, elu))

    @staticmethod
    def g(encoder, zs, a):
        return apply_mlp(encoder[6:], np.hstack([zs, a]), elu)

    def pi(self, actor, encoder, s):
        x = np.hstack([apply_avg_l1_norm(s @ actor[0] + actor[1]), self.f(encoder, s)])
        return np.tanh(apply_mlp(actor[2:], x, relu))

    def q(self, critic, encoder, s, a):
        zs = self.f(encoder, s)
        projection = apply_avg_l1_norm(np.hstack([s, a]) @ critic[0] + critic[1])
        return apply_mlp(critic[2:], np.hstack([projection, self.g(encoder, zs, a), zs]), elu)[:, 0]

    def apply_update(self, s, a, r, discount, s2, noises):
        """Return each transition's largest absolute TD error, from which LAP takes its priority."""
        config, next_zs = self.config, self.f(self.encoder, s2)
        fixed, fixed_target = self.fixed_encoder, self.fixed_encoder_target
        self.encoder_optimizer.apply_step(
            lambda: np.mean((self.g(self.encoder, self.f(self.encoder, s), a) - next_zs) ** 2)
        )

        a2 = add_smoothing_noise(self.pi(self.actor_target, fixed_target, s2), noises[0], config)
        next_values = [self.q(critic, fixed_target, s2, a2) for critic in self.critic_targets]
        y = r + discount * np.clip(np.min(next_values, axis=0), *self.clip_range)
        self.td_targets += list(y)

        def compute_errors(critic):
            return np.abs(self.q(critic, fixed, s, a) - y)

        def compute_huber_loss(critic):
            errors = compute_errors(critic)
            return np.mean(np.where(errors < 1, errors * errors / 2, errors))

        def compute_actor_loss():
            action = self.pi(self.actor, fixed, s)
            return -np.mean([self.q(critic, fixed, s, action) for critic in self.critics])

        td_errors = np.max([compute_errors(critic) for critic in self.critics], axis=0)
        for critic, optimizer in zip(self.critics, self.critic_optimizers, strict=True):
            optimizer.apply_step(lambda critic=critic: compute_huber_loss(critic))
        if self.t % config.policy_delay == 0:
            self.actor_optimizer.apply_step(compute_actor_loss)
        if self.t % config.sync_every == 0:
            self.actor_target, self.critic_targets = copy.deepcopy((self.actor, self.critics))
            self.fixed_encoder_target, self.fixed_encoder = fixed, copy.deepcopy(self.encoder)
            self.clip_range = min(self.td_targets), max(self.td_targets)
        self.t += 1
        return td_errors
