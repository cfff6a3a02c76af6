"""The API's routes, and who may use them."""

import contextlib
import ipaddress
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

import msgspec
import uvicorn
from fastapi import FastAPI, Form, HTTPException, Request, Response, UploadFile
from fastapi.responses import FileResponse, JSONResponse

from labctl import __version__
from labctl.api.job_queue import ApiJob, JobQueue
from labctl.core.errors import InputError, LabError, explaining_os_errors

TOKEN_VARIABLE = "LABCTL_API_TOKEN"
_MIN_TOKEN_LENGTH = 16
_FormText = Annotated[str | None, Form()]


def serve(queue: JobQueue, host: str, port: int, max_bytes: int, show: Callable[[str], None]) -> None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if (token or not _is_loopback(host)) and len(token) < _MIN_TOKEN_LENGTH:
        raise InputError(
            f"set {TOKEN_VARIABLE} to a token of {_MIN_TOKEN_LENGTH} characters or more; "
            "only a --host on loopback works without a token"
        )
    with explaining_os_errors(f"cannot listen on {host}:{port}", "choose another --host or --port"):
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    show(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
    queue.start()
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(application(queue, token, max_bytes), log_level="warning")).run([listener])


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


def _refusal(request: Request, token: str, max_bytes: int) -> tuple[int, str] | None:
    """Returns the HTTP status and the reason if the request is refused. It reads only the headers, not the upload."""
    headers = request.headers
    if token and not secrets.compare_digest(headers.get("authorization", "").encode(), f"Bearer {token}".encode()):
        return 401, "send the token as `Authorization: Bearer …`"
    # Any web page that the user opens can reach loopback.
    if not token and ("origin" in headers or not _is_loopback(request.url.hostname or "")):
        return 403, "without a token, the API accepts only programs on this machine, and no web pages"
    if "transfer-encoding" in headers:
        return 411, "send the upload with a Content-Length header"
    if int(headers.get("content-length", 0)) > max_bytes:
        return 413, f"the upload is larger than the limit of {max_bytes >> 20} MiB"
    return None


def application(queue: JobQueue, token: str, max_bytes: int) -> FastAPI:
    # FastAPI's documentation pages would load scripts from the internet.
    app = FastAPI(title="labctl batch", version=__version__, docs_url=None, redoc_url=None)

    @app.middleware("http")
    async def guard(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        refusal = _refusal(request, token, max_bytes)
        return JSONResponse({"detail": refusal[1]}, refusal[0]) if refusal else await call_next(request)

    @app.exception_handler(LabError)
    def error_response(_: Request, error: LabError) -> Response:
        return JSONResponse({"detail": str(error)}, 400 if isinstance(error, InputError) else 500)

    def find_job(job_id: str | None) -> ApiJob:
        if not job_id and len(queue.jobs) > 1:
            raise HTTPException(400, "there are several jobs; choose one with ?job_id=")
        if not (job := queue.jobs.get(job_id) if job_id else next(iter(queue.jobs.values()), None)):
            raise HTTPException(404, "there is no such job")
        return job

    @app.post("/start-inference/")
    def start_inference(
        input_csv: UploadFile,
        model_list_txt: UploadFile,
        column: Annotated[str, Form()] = "",
        encoding: Annotated[str, Form()] = "utf-8",
        expected: _FormText = None,
        system: _FormText = None,
        max_tokens: _FormText = None,
        temperature: _FormText = None,
        top_p: _FormText = None,
        top_k: _FormText = None,
        seed: _FormText = None,
    ) -> dict[str, Any]:
        fields = {"column": column, "encoding": encoding, "expected": expected, "system": system, "seed": seed}
        fields |= {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k}
        job = queue.submit(input_csv.file, input_csv.filename or "", model_list_txt.file, fields)
        return {"job_ids": [job.job_id], "status": job.status}

    @app.get("/status/{job_id}")
    def status(job_id: str) -> Any:
        return msgspec.to_builtins(find_job(job_id))

    @app.get("/merge-results/")
    def merge_results(job_id: str | None = None) -> Any:
        queue.write_output(job := find_job(job_id))
        return msgspec.to_builtins(job)

    @app.get("/download-latest")
    def download_latest(
        job_id: str | None = None, file: Literal["output", "errors", "warnings", "page"] = "output"
    ) -> Response:
        queue.write_output(job := find_job(job_id))
        if not (name := job.result and getattr(job.result, file)):
            raise HTTPException(404 if job.result else 409, f"the job is {job.status}, and has no {file} file")
        return FileResponse(queue.folder(job) / name, filename=name, headers={"X-Job-Status": job.status})

    return app
