from shardwise.graph import capture
from shardwise.graph.ir.build import build_ir
from shardwise.rules.decomposition import decompose


def traced(model, loss_fn, batch):
    return build_ir(decompose(capture(loss_fn, model, batch, device="cpu"), split_classes=True)[0])
