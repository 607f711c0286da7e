"""A stand-in for Google Cloud Storage: as much of its JSON API as gcsfs, TensorStore and Google's client use."""

import email
import itertools
import json
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

TIME = "2026-01-01T00:00:00.000Z"


class Bucket(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.uploads, self.generations = {}, {}, itertools.count(1)

    @property
    def environment(self):
        """Sends each client here, and keeps it from looking for credentials."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "FSSPEC_GCS": '{"token": "anon"}',
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], self.url.split("//")[1]),
        }

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients hang up on answers that they no longer need.
            super().handle_error(request, address)

    def put(self, name, content):
        self.objects[name] = next(self.generations), content
        return self.describe(name)

    def describe(self, name):
        generation, content = self.objects[name]
        facts = {"generation": str(generation), "size": str(len(content)), "updated": TIME, "timeCreated": TIME}
        return {"kind": "storage#object", "bucket": "bucket", "name": name, **facts}

    def listing(self, prefix, delimiter):
        names = sorted(name for name in list(self.objects) if name.startswith(prefix))
        deeper = {name: name[len(prefix) :].split("/")[0] for name in names if delimiter and "/" in name[len(prefix) :]}
        items = [self.describe(name) for name in names if name not in deeper]
        return {"items": items, "prefixes": sorted({f"{prefix}{folder}/" for folder in deeper.values()})}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def serve(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, content, headers = self.answer(url.path, dict(parse_qsl(url.query)), body)
        except KeyError:
            status, content, headers = 404, {"error": {"code": 404, "message": "Not found"}}, {}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "Content-Type": "application/json", **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer(self, path, query, body):
        bucket, names = self.server, [unquote(name) for name in re.findall(r"/o/([^/]+)", path)]
        name = next(iter(names), query.get("name"))
        generation = str(bucket.objects.get(name, [0])[0])
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, b"", {}
        if query.get("ifGenerationNotMatch") == generation != "0":
            return 304, b"", {}
        if path.startswith("/upload"):
            return self.upload(query, body)
        if self.command == "DELETE":
            del bucket.objects[name]
            return 204, b"", {}
        if len(names) == 2:
            return 200, {"done": True, "resource": bucket.put(names[1], bucket.objects[name][1])}, {}
        if query.get("alt") == "media":
            return self.download(bucket.objects[name][1], {"x-goog-generation": generation})
        if name:
            return 200, bucket.describe(name), {}
        if path.rstrip("/").endswith("/o"):
            return 200, bucket.listing(query.get("prefix", ""), query.get("delimiter")), {}
        return 200, {"kind": "storage#bucket", "name": "bucket"}, {}

    def upload(self, query, body):
        bucket = self.server
        if "upload_id" in query:  # These tests' files fit in one piece.
            return 200, bucket.put(bucket.uploads[query["upload_id"]], body), {}
        if query["uploadType"] == "resumable":
            bucket.uploads[number := str(next(bucket.generations))] = query.get("name") or json.loads(body)["name"]
            return 200, {}, {"Location": f"{bucket.url}/upload?upload_id={number}"}
        if query["uploadType"] == "multipart":
            form = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body)
            facts, body = (part.get_payload(decode=True) for part in form.get_payload())
            query = json.loads(facts)
        return 200, bucket.put(query["name"], body), {}

    def download(self, content, headers):
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        start, part = int(span[1]), content[int(span[1]) : int(span[2] or len(content)) + 1]
        return 206, part, headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(content)}"}

    def log_message(self, *_):
        pass
