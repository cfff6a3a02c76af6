# For a cluster that cannot download packages: labctl's libraries and programs, ready installed.
# Pods still run the user's own labctl, from the share.
FROM python:3.12-slim-trixie

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src \
 && LABCTL_CACHE=/opt/labctl python -c "import os; from labctl.system import programs; \
from labctl.measure.tools.genaiperf import GenAiPerf; \
os.symlink(programs.find('helm', print), '/usr/local/bin/helm'); \
os.symlink(GenAiPerf(print).program, '/usr/local/bin/genai-perf')" \
 && rm -r /src /opt/labctl/downloads

USER 1000:1000
