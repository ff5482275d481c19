"""The real Ollama, on a free port of loopback, with its models in a folder of its own."""

import json
import os
import socket
import subprocess
import time
import urllib.request


class Ollama:
    def __init__(self, folder, **variables):
        with socket.create_server(("127.0.0.1", 0)) as free:
            host = f"127.0.0.1:{free.getsockname()[1]}"
        self.url = f"http://{host}"
        self._variables = {"PATH": os.environ["PATH"], "HOME": str(folder), "OLLAMA_HOST": host}
        self._variables |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1", **variables}
        self._log = folder / "ollama.log"

    def __enter__(self):
        with self._log.open("w") as log:
            self._server = subprocess.Popen(
                ["ollama", "serve"], env=self._variables, stderr=log, stdout=log
            )
        while "Listening on" not in self._log.read_text():
            assert self._server.poll() is None, self._log.read_text()
            time.sleep(0.1)
        return self

    def __exit__(self, *_):
        self._server.terminate()
        self._server.wait()

    def create(self, name, export, *flags):
        """Import an export. It gets one thread, as several spin when cores are shared."""
        modelfile = export / "Modelfile.one-thread"
        modelfile.write_bytes((export / "Modelfile").read_bytes() + b"PARAMETER num_thread 1\n")
        command = ["ollama", "create", name, "-f", modelfile, *flags]
        done = subprocess.run(
            command, env=self._variables, capture_output=True, text=True, check=False
        )
        assert not done.returncode, done.stderr[-1000:]

    def post(self, route, **fields):
        body = json.dumps({"stream": False, **fields}).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.url}/api/{route}", body) as response:
            return json.load(response)
