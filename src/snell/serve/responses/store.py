"""The responses that clients may go on from. They are kept in memory, apart for each API key."""

import json
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Sequence

from snell.serve.openai.chats import Json
from snell.serve.replies import RefusedError, encoded, invalid
from snell.serve.responses import items

ENTRY_BYTES = 256  # that an entry takes besides its text


def item_id(prefix: str, response_id: str, place: int) -> str:
    """It tells which response has the item."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{place}"


class Store:
    """Each client has `share` bytes, so none can push another's responses out, or tell of them.

    An entry has its whole conversation, so it outlives those that it went on from.
    """

    def __init__(self, share: int) -> None:
        self.share, self._lock = share, threading.Lock()
        self._entries = defaultdict[str, OrderedDict[str, bytes]](OrderedDict)  # the oldest first
        self._sizes = defaultdict[str, int](int)

    def keep(self, client: str, response: Json, conversation: Sequence[items.Whole]) -> bool:
        """False if it is too large. The least recently used make room for it."""
        entry = encoded({"response": response, "input": [x.model_dump() for x in conversation]})
        if len(entry) + ENTRY_BYTES > self.share:
            return False
        with self._lock:
            entries = self._entries[client]
            entries[response["id"]] = entry
            self._sizes[client] += len(entry) + ENTRY_BYTES
            while self._sizes[client] > self.share:
                self._remove(client, next(iter(entries)))
        return True

    def response(self, client: str, response_id: str) -> Json:
        return dict(self._entry(client, response_id)["response"])

    def delete(self, client: str, response_id: str) -> None:
        with self._lock:
            if response_id not in self._entries[client]:
                raise _unknown(response_id)
            self._remove(client, response_id)

    def conversation(
        self, client: str, previous: str | None, given: Sequence[items.Whole | items.Reference]
    ) -> list[items.Whole]:
        """All that the previous response saw and said, and then the given items."""
        found: list[items.Whole] = []
        if previous is not None:
            entry = self._entry(client, previous, "previous_response_id")
            found += items.WHOLE_ITEMS.validate_python(entry["input"] + entry["response"]["output"])
        outputs: dict[str, dict[str, Json]] = {}  # of each response that is referred to
        for item in given:
            if not isinstance(item, items.Reference):
                found.append(item)
                continue
            owner = "resp_" + item.id.partition("_")[2].partition("_")[0]
            if owner not in outputs:
                output = self._entry(client, owner, "input")["response"]["output"]
                outputs[owner] = {x["id"]: x for x in output}
            if item.id not in outputs[owner]:
                raise invalid("input", f"there is no item {item.id!r}, or input has it twice")
            found += items.WHOLE_ITEMS.validate_python([outputs[owner].pop(item.id)])
        return found

    def _entry(self, client: str, response_id: str, param: str | None = None) -> Json:
        with self._lock:
            entries = self._entries[client]
            if response_id not in entries:
                raise _unknown(response_id, param)
            entries.move_to_end(response_id)
            entry = entries[response_id]
        return dict(json.loads(entry))

    def _remove(self, client: str, response_id: str) -> None:
        self._sizes[client] -= len(self._entries[client].pop(response_id)) + ENTRY_BYTES


def _unknown(response_id: str, param: str | None = None) -> RefusedError:
    problem = (
        f"there is no stored response {response_id[:200]!r}: a server keeps only its latest "
        "(--max-stored), and none through a restart"
    )
    if param == "previous_response_id":
        return RefusedError(400, problem, "previous_response_not_found", param)
    return RefusedError(404, problem, None, param)
