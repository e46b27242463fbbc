"""moto's S3 in a process of its own, on loopback. Run as a script, it prints its port.

A bucket's name can ask for a fault. GET /seen gives the requests so far, and forgets them.
"""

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

    def serve(request, start_response):
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
        if path == "/seen":
            start_response("200 OK", [])
            lines, seen[:] = list(seen), []
            return [json.dumps(lines).encode()]
        seen.append(f"{method} {path}")
        writes_object = method == "PUT" and path.count("/") > 1
        if writes_object and path.startswith("/read-only"):
            return refuse(start_response, 403, "AccessDenied")
        if writes_object and path.startswith("/refuses-conditions") and any(name in request for name in CONDITIONS):
            return refuse(start_response, 501, "NotImplemented")
        if path.startswith("/ignores-conditions"):
            request = {name: value for name, value in request.items() if name not in CONDITIONS}
        with lock:  # S3 tests a condition and writes in one step, and moto in two.
            return list(moto(request, start_response))

    return serve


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
