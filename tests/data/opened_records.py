"""The records of some files as the preparation reads them, in a form that is easy to compare."""

import json

from jaxtrain.data.preparation.index import open_index
from jaxtrain.data.preparation.packed import Packed
from jaxtrain.data.preparation.reading import read_again


class OpenedRecords:
    """`records` have lists for tuples. `hashes` are those that the fingerprints are made of."""

    def __init__(self, files, spec):
        index = open_index(Packed().shards(files, spec), spec)
        self.files, self.notices = files, index.notices()
        self.hashes = b"".join(index.records.whole()["hash"].tolist())
        read = (found.record for _, found in read_again(index.shards))
        self.records = [r._replace(content=json.loads(json.dumps(r.content))) for r in read]

    def announce(self):
        self.notices.announce(self.files)
