"""An OpenTelemetry collector that keeps what it is sent."""

import contextlib
import http.server
import threading

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        resource = {one.key: one.value.string_value for one in sent.resource_spans[0].resource.attributes}
        self.server.posts.append((self.path, self.headers["X-Team"], resource["service.name"]))
        self.server.spans += [span for one in sent.resource_spans for scope in one.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()


@contextlib.contextmanager
def running_collector():
    with http.server.HTTPServer(("127.0.0.1", 0), _Handler) as collector:
        collector.posts = []
        collector.spans = []
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector
        collector.shutdown()
