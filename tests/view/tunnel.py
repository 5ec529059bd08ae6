"""A forwarded local port, as `ssh -L` makes one."""

import contextlib
import select
import socket
import socketserver
import threading
from urllib.parse import urlsplit


class Tunnel(socketserver.ThreadingTCPServer):
    """Passes bytes between a free port and the viewer at `url`. While `down`, it hangs up."""

    daemon_threads = True
    request_queue_size = 32

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.port, self.down = urlsplit(url).port, self.server_address[1], False
        self.url = f"http://localhost:{self.port}/"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, near, address):
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self.target)) as far,
        ):
            while True:
                source = select.select([near, far], [], [])[0][0]
                data = source.recv(2**16)
                if self.down or not data:
                    return
                (far if source is near else near).sendall(data)

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
