"""The headline comparison. The other modules here each run as `python -m benchmarks.NAME`."""

from benchmarks import memory, release, speed

if __name__ == "__main__":
    memory.main()
    speed.main()
    release.main()
