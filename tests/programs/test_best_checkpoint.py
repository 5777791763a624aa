"""Lightning on two nodes loads its best checkpoint on the rank that did not write it."""

import pytest

from tests.programs.kills import BIN
from tests.rigs.cluster import NEEDS

pytestmark = [pytest.mark.needs(*NEEDS), pytest.mark.timeout(600)]

PROGRAM = """
import os, subprocess
import lightning, torch
from lightning.pytorch.callbacks import ModelCheckpoint

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, _):
        self.log("score", abs(self.current_epoch - 1.0), on_epoch=True, on_step=False, sync_dist=True)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

keep = ModelCheckpoint(os.environ["LOCAL_SCRATCH"] + "/ckpt", "{epoch}", monitor="score")
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", num_nodes=2, devices=1, max_epochs=3, callbacks=[keep], logger=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 4)))
print(f"rank {trainer.global_rank} had it: {os.path.exists(keep.best_model_path)}", flush=True)
trainer.strategy.barrier()
subprocess.run(["scratch", "sync", "ckpt"], check=True)
best = Model.load_from_checkpoint(keep.best_model_path)
print(f"rank {trainer.global_rank} loaded {best.layer.weight.sum().item()}", flush=True)
"""


def test_every_rank_loads_the_best_checkpoint_after_a_sync(cluster):
    cluster.shell("cat >best.py", stdin=PROGRAM)
    script = f"GLOO_SOCKET_IFNAME=eth0 scratch run --out ckpt:~/best -- srun {BIN}/python best.py"
    output = cluster.run(script, "-N2", "--ntasks-per-node=1", timeout=500)
    assert "rank 1 had it: False" in output
    first, second = (line.split()[-1] for line in output.splitlines() if " loaded " in line)
    assert first == second
    assert [path.name for path in (cluster.home() / "best").glob("*ckpt*")] == ["epoch=1.ckpt"]
