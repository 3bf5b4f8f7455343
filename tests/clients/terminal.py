"""terminal.py COMMAND...: runs it on an emulated terminal, and presses Ctrl-C once a host is paused.

Prints the screen as it was then, a line of dashes, and the screen at the end.
"""

import fcntl
import os
import pty
import struct
import sys
import termios

import pyte

ROWS = 12
COLUMNS = 120

child, terminal = pty.fork()
if child == 0:
    fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("HHHH", ROWS, COLUMNS, 0, 0))
    os.execvp(sys.argv[1], sys.argv[1:])

screen = pyte.Screen(COLUMNS, ROWS)
stream = pyte.ByteStream(screen)


def show():
    print("\n".join(row.rstrip() for row in screen.display))


def read():
    try:
        return os.read(terminal, 4096)
    except OSError:
        return b""


pressed = False
while output := read():
    stream.feed(output)
    # The pause shows a moment before the request that drew it is held again.
    status = screen.display[-1]
    if not pressed and "paused until" in status and "1 held" in status:
        show()
        print("-----")
        os.write(terminal, b"\x03")
        pressed = True
show()
print("scrolls whole:", screen.margins in (None, (0, ROWS - 1)))
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
