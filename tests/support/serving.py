"""A prediction server in a process of its own."""

import base64
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import requests


def encoded(file):
    return base64.b64encode(Path(file).read_bytes()).decode()


class Server:
    def __init__(self, command, **environment):
        self.health_route = environment.get("AIP_HEALTH_ROUTE", "/health")
        self.predict_route = environment.get("AIP_PREDICT_ROUTE", "/predict")
        self.log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            command, env=os.environ | environment, stdout=self.log, stderr=subprocess.PIPE, text=True
        )
        self.url = re.search(r"http://[\d.:]+", self.process.stderr.readline())[0]

    def health(self):
        return requests.get(self.url + self.health_route).status_code

    def ready(self):
        while self.health() != 200:
            time.sleep(0.2)
        return self

    def post(self, **request):
        return requests.post(self.url + self.predict_route, **request)

    def predict(self, instances, **parameters):
        return self.post(json={"instances": instances, "parameters": parameters})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        assert "Traceback" not in self.process.communicate()[1]
        self.log.close()
