"""The `detector` command: a user's mistake exits 2 with a short message, and an interruption 130 or 143."""

import time
from collections.abc import Sequence

from detector import log
from detector.cli.arguments import parse
from detector.cli.process import Terminated, set_up_process
from detector.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    started = time.monotonic()
    arguments = parse(argv)
    set_up_process()
    try:
        from detector.cli import commands

        commands.run(arguments, started)
    except (UserError, OSError) as error:
        log.error("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
        return 2
    except KeyboardInterrupt as interrupt:
        log.error("\n".join(["Interrupted.", *getattr(interrupt, "__notes__", [])]))
        return 143 if isinstance(interrupt, Terminated) else 130
    return 0
