import signal
import subprocess
import sys

import openai


def test_the_command_prints_its_url_and_serves_until_ctrl_c(model_folder):
    command = [sys.executable, "-m", "afterword", "serve", "--model", model_folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            with openai.OpenAI(base_url=url, api_key="any") as client:
                response = client.responses.create(model="", input="ab", max_output_tokens=1)
            assert response.usage.output_tokens == 1
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130
        finally:
            process.kill()
