"""last_finished.json: names the last run whose model was judged."""

from trainer.storage.documents import Document


class LastFinished(Document):
    FORMAT = "shardline.last_finished"

    run_id: str
    finished: str
