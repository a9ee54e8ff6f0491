"""Samplers and compressors that a user's experiment might name."""

import random

import numpy as np
import torch


class Half:
    def encode(self, update, generator):
        return {"values": update.bfloat16()}

    def decode(self, message, size):
        return message["values"].float()


class Amplifier(Half):
    error_feedback = True

    def decode(self, message, size):
        return 1000 * message["values"].float()


class Unnamed(Half):
    def encode(self, update, generator):
        return update


class Rotating:
    """It has a state of its own, reads the pool's, and draws from a global generator."""

    def __init__(self):
        self.next = 0

    def draw(self, pool):
        self.next = (self.next + 1) % 3
        least_picked = 3 + np.argmin(pool.picked[3:])
        return {self.next, least_picked, random.randrange(pool.population)}


class Reading:
    def __init__(self, what):
        self.what = what

    def draw(self, pool):
        found = (
            pool.losses(range(pool.population))
            if self.what == "losses"
            else getattr(pool, self.what)
        )
        return torch.tensor(found.copy()).argsort(stable=True)[: pool.size]


class Fixed:
    def __init__(self, clients):
        self.clients = clients

    def draw(self, pool):
        return self.clients


class Sketch:
    """Its places are drawn once, and are not sent."""

    def __init__(self):
        self.places = torch.randperm(80)[:40]

    def encode(self, update, generator):
        return {"values": update[self.places].bfloat16()}

    def decode(self, message, size):
        return torch.zeros(size).index_copy(0, self.places, message["values"].float())
