"""Runs the README's service until it reports an order, and expects a clean end on SIGTERM."""

import select
import subprocess
import sys
import time

PATIENCE = 60


def main(program: str) -> None:
    with subprocess.Popen([program], stdout=subprocess.PIPE, text=True) as service:
        try:
            assert service.stdout is not None
            is_ready = select.select([service.stdout], [], [], PATIENCE)[0]
            line = service.stdout.readline() if is_ready else ""
            if "order" not in line:
                sys.exit(f"the service reported no order, but {line!r}")
            print(line, end="")
            # It gives no sign of when it begins to listen for signals, which is after its confirm.
            time.sleep(2)
            if service.poll() is not None:
                sys.exit("the service ended by itself")
            service.terminate()
            if code := service.wait(PATIENCE):
                sys.exit(f"the service ended with {code} on SIGTERM")
        finally:
            service.kill()


if __name__ == "__main__":
    main(sys.argv[1])
