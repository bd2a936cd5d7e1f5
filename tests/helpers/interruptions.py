"""Real kills and failing writes, in processes of their own."""

import multiprocessing
import os
import signal

import pytest
import torch

# Imported once by the server that the processes are forked from, instead of by each of them.
_SLOW_IMPORTS = [
    "captum_amortized.cli.rows",
    "torch._dynamo",
    "transformers.pipelines",
    __name__,
]


def in_process(function, *arguments):
    """The exit code of a process that calls a module's function; minus the signal that ended it."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs POSIX signals")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    process = context.Process(target=_on_one_thread, args=(function, *arguments))
    process.start()
    process.join()
    return process.exitcode


def _on_one_thread(function, *arguments):
    torch.set_num_threads(1)
    function(*arguments)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def press_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs begin without it.
    signal.raise_signal(signal.SIGINT)


def limit_file_size(size):
    """From now on the system refuses to write beyond that many bytes of any file."""
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def after(n_calls, interrupt, function=lambda *_: None):
    """Wrap ``function``, so that ``interrupt`` runs before its call number ``n_calls + 1``."""
    calls = 0

    def counting(*arguments, **keywords):
        nonlocal calls
        calls += 1
        if calls == n_calls + 1:
            interrupt()
        return function(*arguments, **keywords)

    return counting


def after_updates(n_updates, interrupt):
    """Return a context in which ``interrupt`` runs once training has made ``n_updates``."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    return register_optimizer_step_pre_hook(after(n_updates, interrupt))
