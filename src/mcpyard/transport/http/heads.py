"""A limit on a request's URL, headers and trailers.

uvicorn's parser has none, and gathers them before anyone's token can be checked.
"""

from mcpyard.transport.http.gathering import GatheringProtocol

_MAX_HEAD_BYTES = 256 * 1024


class HeadLimitingProtocol(GatheringProtocol):
    _head_bytes = 0  # Since the last piece of a body, or the end of the last request.

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _MAX_HEAD_BYTES:
            self.send_400_response("The URL and headers are over the limit of 256 KiB.")

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()
