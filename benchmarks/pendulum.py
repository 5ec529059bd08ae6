"""Pendulum seen only as a picture of its rod: the id benchmarks.pendulum:PendulumPictures-v0."""

import cv2
import gymnasium as gym
import numpy as np

_SIDE, _ROD, _FINE = 48, 18, 16  # pixels; OpenCV places a line to a sixteenth of one


def _drawn(obs: np.ndarray) -> np.ndarray:
    middle = np.full(2, _SIDE / 2)
    ends = (_FINE * np.array([middle, middle - _ROD * obs[[1, 0]]])).astype(int).tolist()
    return cv2.line(np.zeros((_SIDE, _SIDE), np.uint8), *ends, 255, 4, cv2.LINE_AA, shift=4)


def _make() -> gym.Env:
    pictures = gym.spaces.Box(0, 255, (_SIDE, _SIDE), np.uint8)
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1").unwrapped, _drawn, pictures)


gym.register("PendulumPictures-v0", _make, max_episode_steps=200)
