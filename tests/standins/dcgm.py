"""DCGM's exporter, for cards that draw a steady 100 W. Run in a pod, it lists one for each engine that has told it."""

import time
from http.server import BaseHTTPRequestHandler, HTTPServer

WATTS = 100
pods = set()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        pods.update(self.path.split("/")[2:])
        readings = {"GPU_UTIL": 80, "FB_USED": 2048, "POWER_USAGE": WATTS}
        readings["TOTAL_ENERGY_CONSUMPTION"] = round(time.monotonic() * WATTS * 1000)
        self.send_response(200)
        self.end_headers()
        for pod in pods:
            for name, value in readings.items():
                labels = f'UUID="GPU-{pod}",modelName="NVIDIA L4",exported_pod="{pod}"'
                self.wfile.write(f"DCGM_FI_DEV_{name}{{{labels}}} {value}\n".encode())


if __name__ == "__main__":
    HTTPServer(("", 9400), Handler).serve_forever()
