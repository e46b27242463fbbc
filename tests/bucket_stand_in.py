"""moto's S3 in a process of its own, on loopback. Run as a script, it prints its port.

A bucket's name can ask for a fault. GET /seen gives the requests so far, and forgets them. GET /age?BUCKET
makes its objects eight days older.
"""

import datetime
import json
import logging
import os
import sys
import threading

CONDITIONS = ("HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH")


def application():
    from moto.moto_server.werkzeug_app import create_backend_app

    moto, seen, lock = create_backend_app("s3"), [], threading.Lock()

    def refuse(start_response, status, code):
        start_response(f"{status} {code}", [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]

    def serve_without_listing(request, start_response):
        """To the key `reader`, which may only get objects, a missing one is 403 and not 404."""
        answer = []
        body = list(moto(request, lambda status, headers, *_: answer.extend((status, headers))))
        if "/" not in request["PATH_INFO"].strip("/") or answer[0].startswith("404"):
            body = refuse(start_response, 403, "AccessDenied")
            return [] if request["REQUEST_METHOD"] == "HEAD" else body
        start_response(*answer)
        return body

    def serve(request, start_response):
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
        if path == "/seen":
            start_response("200 OK", [])
            lines, seen[:] = list(seen), []
            return [json.dumps(lines).encode()]
        if path == "/age":
            _age(request["QUERY_STRING"], datetime.timedelta(days=8))
            start_response("200 OK", [])
            return []
        seen.append(f"{method} {path}")
        writes_object = method == "PUT" and path.count("/") > 1
        if writes_object and path.startswith("/read-only"):
            return refuse(start_response, 403, "AccessDenied")
        if writes_object and path.startswith("/refuses-conditions") and any(name in request for name in CONDITIONS):
            return refuse(start_response, 501, "NotImplemented")
        if path.startswith("/ignores-conditions"):
            request = {name: value for name, value in request.items() if name not in CONDITIONS}
        if path.startswith("/bare-etags") and "HTTP_IF_MATCH" in request and method == "PUT":  # As Ceph does.
            etag = request["HTTP_IF_MATCH"]
            request["HTTP_IF_MATCH"] = '"no such ETag"' if etag.startswith('"') else f'"{etag}"'
        if (
            "HTTP_X_AMZ_COPY_SOURCE" in request and "partNumber" in request["QUERY_STRING"]
        ):  # As the Hub's gateway does.
            return refuse(start_response, 501, "NotImplemented")
        if "Credential=reader/" in request.get("HTTP_AUTHORIZATION", ""):
            return serve_without_listing(request, start_response)
        with lock:  # S3 tests a condition and writes in one step, and moto in two.
            return list(moto(request, start_response))

    return serve


def _age(bucket, time):
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    keys = s3_backends[DEFAULT_ACCOUNT_ID]["aws"].buckets[bucket].keys
    for name in list(keys):
        keys[name].last_modified -= time


def environment(url):
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


if __name__ == "__main__":
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()  # It ends with the process that started it.
    os._exit(0)
