"""Worker processes that exchange JSON lines with a benchmark, and the Python that runs them."""

import json
import os
import queue
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
SOURCE_DIRECTORY = BENCHMARK_DIRECTORY.parent / "src"


class Worker:
    """Runs `script`, which calls `serve_requests`, and waits until it has initialized.

    Attributes:
        info: The first value that the script's generator yielded.
    """

    def __init__(self, script, job, python=sys.executable, environ=None):
        self.job = job
        self.process = subprocess.Popen(
            [python, BENCHMARK_DIRECTORY / script, json.dumps(job)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | (environ or {}),
        )
        self.info = self.read_response()

    def send_request(self, request=None):
        """Return the worker's response to `request`."""
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return self.read_response()

    def read_response(self):
        if not (line := self.process.stdout.readline()):
            raise ChildProcessError(f"Worker {self.job} exited with code {self.process.wait()}.")
        return json.loads(line)

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.process.communicate()  # closing stdin ends `serve_requests`


def serve_requests(create_generator):
    """Send each request to `create_generator(**job)`, and respond with each value it yields."""
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keep library output out of the responses
    generator = create_generator(**json.loads(sys.argv[1]))
    print(json.dumps(next(generator)), file=responses, flush=True)
    for line in sys.stdin:
        print(json.dumps(generator.send(json.loads(line))), file=responses, flush=True)
    generator.close()


def create_td3_environ(source_directory=SOURCE_DIRECTORY, backend=None):
    """Return the environment variables that select td3's source tree and Keras backend."""
    return {"PYTHONPATH": str(source_directory)} | ({"KERAS_BACKEND": backend} if backend else {})


def parse_source_directory(text):
    if not (Path(text) / "td3" / "__init__.py").exists():
        sys.exit(f"--release-source must contain the td3 package; {text}/td3 does not exist.")
    return Path(text).resolve()


def add_release_argument(parser):
    parser.add_argument(
        "--release-source",
        type=parse_source_directory,
        metavar="DIR",
        help="also measure the td3 package in DIR, such as the src directory of a release",
    )


def add_peers_argument(parser, default_name=".venv"):
    parser.add_argument(
        "--peers",
        type=Path,
        default=BENCHMARK_DIRECTORY / default_name,
        metavar="DIR",
        help="the peers' virtual environment; created if it does not exist",
    )


def install_peers(directory, requirements_name="peers.txt"):
    """Return the Python of the virtual environment in `directory`, creating it if it is missing."""
    python = directory.absolute() / "bin" / "python"
    if not python.exists():
        venv.create(directory, with_pip=True)
        requirements = BENCHMARK_DIRECTORY / requirements_name
        if subprocess.run([python, "-m", "pip", "install", "-q", "-r", requirements]).returncode:
            python.unlink()  # so that the next call retries
            sys.exit(f"Installing {requirements} into {directory} failed.")
    return python


def map_on_pinned_cores(function, jobs):
    """Return `[function(job) for job in jobs]`, computed by one thread per core. Linux only.

    A child process inherits the affinity of the thread that starts it.
    """
    cores, free_cores = os.sched_getaffinity(0), queue.SimpleQueue()
    for core in sorted(cores):
        free_cores.put(core)

    def pin_thread():
        os.sched_setaffinity(0, {free_cores.get()})

    with ThreadPoolExecutor(len(cores), initializer=pin_thread) as executor:
        return list(executor.map(function, jobs))
