from shardwise.flow import flow_of
from shardwise.graph import capture
from shardwise.rules.decomposition import decompose


def traced(model, loss_fn, batch):
    return flow_of(decompose(capture(loss_fn, model, batch, device="cpu"), split_classes=True)[0])
