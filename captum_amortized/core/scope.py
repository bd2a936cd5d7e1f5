"""What one call of the user's shares with every call of the model: a batch limit and a log."""

import re
import sqlite3
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.precision import AS_GIVEN, current_path, values_differ
from captum_amortized.errors import NoGradientError
from captum_amortized.files.access import make_private
from captum_amortized.files.packing import digest, pack, unpack

T = TypeVar("T")

# Only CUDA's allocator has an error class of its own. The others raise RuntimeError.
_OUT_OF_MEMORY = re.compile("DefaultCPUAllocator|out of memory|bad_alloc|ALLOC_FAILED")


def path_digest(*values: object) -> str:
    """Return a digest of ``values`` that differs for each numeric path."""
    return digest(*values) if (path := current_path()) == AS_GIVEN else digest(*values, path)


# The version of a new log. An older one's fit may have encoded the same inputs differently.
_VERSION = 2


class QueryLog:
    """A SQLite table of answers, keyed by a digest of the query. Each is written on arrival.

    Args:
        path: The file, which only its owner can read and no other process can open meanwhile.
            ``None`` gives a log that lasts as long as this object, and is left out of a pickle.

    Attributes:
        method: A digest of the method and its settings, for keys that belong to one method.
        is_older: Whether an earlier version of this package created the file.
    """

    def __init__(self, path: Path | None) -> None:
        self.path, self.method = path, ""
        self._section: tuple[int, ...] = ()
        self._asked: set[str] = set()
        if path is not None:
            make_private(path)
        with self._clear_errors():
            self._database = sqlite3.connect(
                path or "", timeout=0, isolation_level=None, check_same_thread=False
            )
            self.close = weakref.finalize(self, self._database.close)
            try:
                self._database.executescript(
                    "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; "
                    "PRAGMA synchronous = NORMAL; BEGIN EXCLUSIVE;"
                )
                run = self._database.execute
                if run("SELECT name FROM sqlite_master").fetchone() is None:
                    run("CREATE TABLE answers (question TEXT PRIMARY KEY, answer BLOB)")
                    run(f"PRAGMA user_version = {_VERSION}")
                self.is_older = run("PRAGMA user_version").fetchone()[0] < _VERSION
                run("COMMIT")
            except sqlite3.Error:
                self.close()
                raise

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()

    def get(self, query: object) -> Any:
        """Return the recorded answer, with its tensors on the CPU, or ``None`` if there is none."""
        return self._read(path_digest(query, *self._section))

    def put(self, query: object, answer: object) -> None:
        """Record an answer of tensors and JSON values."""
        self._write(path_digest(query, *self._section), answer)

    def recall(self, query: object, ask: Callable[[], Any]) -> Any:
        """Return an earlier fit's answer. If there is none, call ``ask`` and record its result."""
        key = path_digest(query, *self._section)
        if key in self._asked or (answer := self._read(key)) is None:
            self._write(key, answer := ask())
            self._asked.add(key)
        return answer

    def check_model(self, inputs: object, outputs: Tensor, *, half: bool) -> None:
        """Use the recorded answers only if their fit began with the same inputs and outputs.

        Otherwise a checkpoint is refused, unless it is an older version's. That one, and a log
        without a file, go on in a section of their own.
        """
        self._section, self._asked = (), set()
        while True:
            known, expected = self.recall("beginning", lambda: (digest(inputs), outputs))
            is_older = self.is_older and not self._section
            is_same_inputs = known == digest(inputs)
            is_same = expected.shape == outputs.shape and not values_differ(
                expected, outputs, half=half
            )
            if is_same and (is_same_inputs or is_older):
                return
            if self.path is not None and (is_same_inputs or not is_older):
                other = (
                    "a different model"
                    if is_same_inputs
                    else "other inputs, another seed or another method"
                )
                raise ValueError(
                    f"The checkpoint in {self.path.parent} belongs to a fit with {other}. Repeat "
                    "that fit, or give this one a checkpoint_dir of its own."
                )
            self._section = (sum(self._section) + 1,)

    def _read(self, key: str) -> Any:
        with self._clear_errors():
            cursor = self._database.execute("SELECT answer FROM answers WHERE question = ?", [key])
            found = cursor.fetchone()
        return None if found is None else unpack(found[0], self.path)

    def _write(self, key: str, answer: object) -> None:
        with self._clear_errors():
            self._database.execute(
                "INSERT OR REPLACE INTO answers VALUES (?, ?)", [key, pack(answer)]
            )

    @contextmanager
    def _clear_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            is_taken = error.sqlite_errorcode == sqlite3.SQLITE_BUSY
            cause = "another fit is using it" if is_taken else error
            raise OSError(
                f"Cannot use the checkpoint {self.path or 'in the temporary folder'}: {cause}."
            ) from None
        except sqlite3.DatabaseError as error:
            raise ValueError(
                f"{self.path} is damaged ({error}). Delete it, and its work will be done again."
            ) from None


@dataclass
class Scope:
    """The limit, the log and the memory of one fit or one call of ``explain``.

    Attributes:
        max_examples: The user's ``max_examples_per_batch``.
        max_tokens: The most examples times their cost. It falls whenever memory runs out.
        outputs: What the model's outputs mean, once that is known.
        log: During a fit, where the model's answers are recorded.
        memo: What a kind of model remembers until the call ends. It is left out of a pickle.
    """

    max_examples: int = sys.maxsize
    max_tokens: int = sys.maxsize
    outputs: OutputSpace | None = None
    log: QueryLog | None = None
    memo: dict[Hashable, Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Scope, (self.max_examples, self.max_tokens, self.outputs)

    def size(self, cost: int) -> int:
        """Return how many examples of ``cost`` tokens each may go into one call."""
        return min(self.max_examples, max(self.max_tokens // cost, 1))

    def map(self, call: Callable[[Tensor], T], rows: Tensor, cost: int) -> list[T]:
        """Return the results of ``call`` on parts of ``rows``, halved while memory runs out."""
        results: list[T] = []
        with in_scope(self):
            while len(part := rows[: self.size(cost)]):
                with self.shrinking(len(part), cost):
                    results.append(call(part))
                    rows = rows[len(part) :]
        return results

    @contextmanager
    def shrinking(self, size: int, cost: int) -> Iterator[None]:
        """If memory runs out for ``size`` examples, end the block and lower the limit."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
            self.max_tokens = size // 2 * cost

    def recall(self, query: object, ask: Callable[[], T]) -> T:
        """Return ``ask()``, from the log if it has been recorded there."""
        return ask() if self.log is None else cast(T, self.log.recall(query, ask))


_CURRENT: ContextVar[Scope] = ContextVar("scope")


def current_scope() -> Scope:
    """Return the scope in which the model is being called. A direct call has one of its own."""
    return _CURRENT.get(None) or Scope()


@contextmanager
def in_scope(scope: Scope) -> Iterator[None]:
    """Make ``scope`` the current one."""
    outer = _CURRENT.set(scope)
    try:
        yield
    finally:
        _CURRENT.reset(outer)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether ``error`` says that the memory of a device ran out."""
    is_known_class = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
    return is_known_class or _OUT_OF_MEMORY.search(str(error)) is not None


@contextmanager
def as_no_gradient() -> Iterator[None]:
    """Blame the gates for an error. If it has another cause, a plain query raises it again."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, OSError):
            raise
        raise NoGradientError(str(error).rstrip(".")) from error
