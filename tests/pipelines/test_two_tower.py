"""The recommender of examples/two_tower."""

import json
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

from examples.two_tower.two_tower import predictor, score
from examples.two_tower.two_tower.model import WIDTH, ShardedTable
from examples.two_tower.two_tower.ratings import Rating, read_ratings, split
from tests.support import CHECKOUT, shardline
from trainer import storage
from trainer.errors import InputError

NOON = 1_704_110_400  # of 1 January 2024


def table(content):
    Path("ratings.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return storage.absolute("ratings.csv")


def test_the_documented_commands_promote_a_model_that_recommends():
    shutil.copytree(CHECKOUT / "examples/two_tower", ".", dirs_exist_ok=True)
    block = re.search(r"```sh\n(.*?)```", (CHECKOUT / "docs/recommender.md").read_text(), re.DOTALL)[1]
    _, make, run = map(shlex.split, block.replace("\\\n", "").splitlines())
    subprocess.run([sys.executable, *make[1:]], check=True)
    result = shardline(*run[1:])
    assert (result["outcome"], result["training"]["world_size"]) == ("promoted", 2)
    for metric in ("ndcg_at_10", "recall_at_10"):
        assert result["metrics"]["means"][metric] > 1.3 * result["metrics"]["baseline_means"][metric]

    Path("users.csv").write_text("user\n7\n")
    (answer,) = shardline("predict", "default", "users.csv", "--out", "runs")["predictions"]
    rated = {rating.item for rating in read_ratings(storage.absolute(".")) if rating.user == "7"}
    assert rated and len(set(answer["prediction"]["items"]) - rated) == 10


class Largest(TorchDispatchMode):
    """Finds the size of the largest tensor that this rank really holds."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        held = getattr(result, "_local_tensor", result)
        if type(held) is torch.Tensor and not held.is_meta:
            self.size = max(self.size, held.numel())
        return result


def check_a_sharded_table(rank, meeting):
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    mesh, bags = init_device_mesh("cpu", (2,)), torch.tensor([[0, 50, 51], [100, 0, -1], [-1, -1, -1]])
    with Largest() as largest:
        sharded = ShardedTable(101, mesh, torch.Generator().manual_seed(rank))
        assert 0.009 < sharded.weight.to_local().std() < 0.011
        whole = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(9))
        sharded(bags).mul(whole).sum().backward()
        torch.optim.AdamW(sharded.parameters()).step()
    assert largest.size == (51, 50)[rank] * WIDTH

    plain = sharded.weight.detach().full_tensor().requires_grad_()
    expected = torch.stack([plain[[0, 50, 51]].mean(0), plain[[100, 0]].mean(0), torch.zeros(WIDTH)])
    expected.mul(whole).sum().backward()
    torch.testing.assert_close(sharded(bags), expected)
    torch.testing.assert_close(sharded.weight.grad.full_tensor(), plain.grad)
    dist.destroy_process_group()


def test_a_sharded_table_acts_as_a_whole_one_that_no_rank_holds(tmp_path):
    torch.multiprocessing.spawn(check_a_sharded_table, (tmp_path / "meeting",), nprocs=2)


@pytest.mark.parametrize(
    "content",
    [
        f"userId,movieId,rating,timestamp\n7,Zoë,4.5,{NOON}\n",
        "\ufeffUser ID;Rating;Product;Date\r\n7;4,5;Zoë;2024-01-01 12:00\r\n;;;\r\n\r\n",
        'created_at\titem\titem_id\tcustomer_id\n2024-01-01T13:00:00+01:00\t"a, b"\tZoë\t7.0\n',
        f'"visitorid", "itemid", "timestamp"\n7, "Zoë", {NOON}000\n7, "Zoë", {NOON}999',
        "user|item|time\n7|Zoë|2024-01-01 12:00:00 UTC\n",
    ],
)
def test_usual_tables_read_alike(content):
    assert read_ratings(table(content)) == [Rating(NOON, "7", "Zoë")]


def test_a_table_is_read_from_a_bucket(bucket):
    storage.write_bytes(f"{bucket}/in/ratings.csv", f"user,item,time\n7,a,{NOON}\n".encode())
    assert read_ratings(f"{bucket}/in") == read_ratings(f"{bucket}/in/ratings.csv") == [(NOON, "7", "a")]
    with pytest.raises(InputError, match="holds no ratings"):
        read_ratings(f"{bucket}/other")


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "line 1: No column"),
        ("user,item,rating\n1,2,3\n", "line 1: No column .* gives the time"),
        ("user,item,time\n1,2,3\n1,3,01/02/2024\n", "line 3: Cannot read the time '01/02/2024'"),
        ("user,item,time\n1,2,1.70E+09\n", "line 2: Cannot read the time"),
        ("user,item,time\n1,,3\n", "line 2: .* is empty"),
        ("user,item,time\n1,2\n", "line 2: The row has 2 cells"),
        ("user,item,time\n1,Apollo,13,4\n", "line 2: The row has 4 cells"),
        ('user,item,time\n1,"2,3\n1,3,4\n', "Check the quotes"),
        ("user,item,time\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_another_table_gets_a_message(content, message):
    with pytest.raises(InputError, match=f"ratings.csv.*{message}"):
        read_ratings(table(content))


@pytest.mark.parametrize("seed", range(5))
def test_the_split_is_one_moment_that_neither_row_order_nor_new_ratings_move_back(seed):
    chance = random.Random(seed)
    rows = [f"{chance.randrange(20)},{chance.randrange(30)},{place // 9}" for place in range(200)]

    def split_of(rows):
        return split(read_ratings(table("\n".join(["user,item,time", *rows]))))

    past, test = split_of(rows)
    assert past[-1].time < test[0].time
    assert not {rating[1:] for rating in past} & {rating[1:] for rating in test}
    assert split_of(chance.sample(rows, len(rows))) == (past, test)
    assert split_of(rows[: chance.randrange(50, 200)])[0][-1].time < test[0].time
    with pytest.raises(InputError, match="cannot be split by time"):
        split_of(rows[:9])


def stored(learned_until=0, weight=1.0):
    """A model that goes by the popularity of a to l, except that whoever rated a wants l."""
    popularity = {item: 12 - place for place, item in enumerate("abcdefghijkl")}
    users, items = torch.zeros(2, 12, 1)
    users[0], items[11] = weight, 100
    files = {
        "model.json": {"popularity": popularity, "history": 5, "taste": 1, "learned_until": learned_until},
        "rated.json": {"7": ["a", "newer", "c"]},
    }
    return SimpleNamespace(
        weights={"user_tower.weight": users, "item_tower.weight": items},
        files={name: json.dumps(value) for name, value in files.items()},
    )


def test_an_older_model_is_scored_on_new_users_and_items_but_never_on_what_it_learned():
    past = [f"old{user},{item},1" for user in range(10) for item in "cb"]
    test = ["new,a,2", "new,x,3", "new,y,4", "new,l,5", "old0,d,6"]
    data = table("\n".join(["user,item,time", *past, *test]))
    scored = score(stored(learned_until=1), data)
    # For the new user, l comes first and y is unknown. For old0, d comes second, after a.
    assert scored.values["recall_at_10"].tolist() == [0.5, 1]
    assert scored.values["ndcg_at_10"] == pytest.approx([1 / 1.6309, 0.6309], abs=1e-4)
    assert scored.baseline["recall_at_10"].tolist() == [0, 0]
    with pytest.raises(InputError, match="learned from the test period"):
        score(stored(learned_until=2), data)
    with pytest.raises(FloatingPointError):
        score(stored(weight=torch.nan), data)


def test_the_predictor_leaves_out_what_was_rated():
    predict = predictor(stored())
    instances = [{"user": 7, "count": 99}, {"user": "7", "rated": ["l"], "count": 2}, {"user": "nobody"}]
    assert ["".join(answer["items"]) for answer in predict(instances)] == ["lbdefghijk", "bd", "abcdefghij"]
    for bad in ("7", {}, {"userId": 7}, {"user": None}, {"rated": "a"}, {"user": 7, "count": 0}):
        with pytest.raises(ValueError, match=r"user|count"):
            predict([bad])
