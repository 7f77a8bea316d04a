"""Real processes for tests, forked so that none pays for importing torch again."""

import os
import pickle
import signal
import traceback
import warnings

# It has no entry among the accounts.
STRANGER = 54321


class Child:
    """Runs function(*arguments) in a forked process, which an alarm ends if it hangs."""

    def __init__(self, function, *arguments):
        self._pipe, writing = os.pipe()
        with warnings.catch_warnings():
            # From 3.12 on, Python warns of a fork in a process that has threads.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._id = os.fork()
        if self._id == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                os.write(writing, pickle.dumps(function(*arguments)))
                os._exit(0)
            except BaseException:
                os.write(writing, pickle.dumps(traceback.format_exc()))
            finally:
                os._exit(1)
        os.close(writing)

    def result(self):
        """What the function returned, or the signal that killed the process."""
        with open(self._pipe, "rb") as pipe:
            reply = pipe.read()
        status = os.waitstatus_to_exitcode(os.waitpid(self._id, 0)[1])
        if status < 0:
            return signal.Signals(-status)
        assert status == 0, pickle.loads(reply)
        return pickle.loads(reply)


def in_child(function, *arguments):
    return Child(function, *arguments).result()


def together(*functions):
    """The results of processes that all start at one instant."""
    waiting, starting = os.pipe()

    def start(function):
        os.read(waiting, 1)
        return function()

    with open(waiting, "rb"), open(starting, "wb", buffering=0) as start_line:
        children = [Child(start, function) for function in functions]
        start_line.write(bytes(len(children)))
    return [child.result() for child in children]


def give_up_root():
    """Permissions mean nothing to root."""
    if os.geteuid() == 0:
        os.setgid(STRANGER)
        os.setuid(STRANGER)
