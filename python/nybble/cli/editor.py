"""The line editor of `nybble chat`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from nybble.cli.terminal import note


def entries(save_history: bool, quotes: str) -> Iterator[str]:
    """What is typed or pasted up to each Enter, until Ctrl-D. Within `quotes`, Enter only starts a new line."""
    session: PromptSession[str] = PromptSession(
        "> ",
        prompt_continuation=". ",
        history=_saved_history() if save_history else InMemoryHistory(),
        key_bindings=_keys(quotes),
        output=create_output(always_prefer_tty=True),  # stderr, if the replies go to a file
        enable_suspend=True,
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                note("To leave, press Ctrl-D or type /bye")
        except EOFError:
            return


def _keys(quotes: str) -> KeyBindings:
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        text = event.current_buffer.text.strip()
        if text.startswith(quotes) and quotes not in text.removeprefix(quotes):
            new_line(event)
        else:
            event.current_buffer.validate_and_handle()

    return keys


def _saved_history() -> History:
    state = os.environ.get("XDG_STATE_HOME", "")
    try:
        folder = (Path(state) if Path(state).is_absolute() else Path.home() / ".local/state") / "nybble"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        (path := folder / "history").touch(0o600)
        path.chmod(0o600)
    except (OSError, RuntimeError) as error:  # a home that is read-only, or none
        note(f"nybble: what you type will not be saved for the next chat: {error}")
        return InMemoryHistory()
    return _FileHistory(path)


class _FileHistory(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk, or a stray byte, should not end the chat
            super().store_string(string)
