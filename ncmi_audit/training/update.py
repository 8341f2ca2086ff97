"""What one step does to the weights. It works on tensors alone, so that a GPU can replay it."""

import torch
from torch import Tensor, nn

from ncmi_audit.contracts import Batch, TrainConfig
from ncmi_audit.devices import autocast
from ncmi_audit.errors import brief
from ncmi_audit.progress import say
from ncmi_audit.training.muon import Muon

_CLIP = 5.0


def _optimizer(weights: list[Tensor], rate: Tensor, config: TrainConfig) -> torch.optim.Optimizer:
    if config.optimizer == "sgd":
        sgd = torch.optim.SGD(weights, rate, 0.9, nesterov=True, weight_decay=config.weight_decay, fused=True)
        for weight in weights:  # fused, it cannot start one late, for a skipped step or a layer that was dropped
            sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return sgd
    kind = Muon if config.optimizer == "muon" else torch.optim.AdamW
    return kind(weights, rate, weight_decay=config.weight_decay, fused=True, capturable=rate.is_cuda)


class MixedPrecision(nn.Module):
    """A module that works in `dtype` where that is safe, and answers in float32."""

    def __init__(self, module: nn.Module, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.module = module
        self.dtype = dtype

    def forward(self, images: Tensor) -> Tensor:
        with autocast(images.device, self.dtype):
            return self.module(images).float()


class BatchLoss(nn.Module):
    """The network and its objective as one module, which is what DDP wraps."""

    def __init__(self, network: nn.Module, objective: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.objective = objective

    def forward(self, batch: Batch) -> Tensor:
        return self.objective(self.network(batch.images), batch)


class Update:
    """Call it with a batch, once `rate` is set. It returns the loss."""

    def __init__(self, batch_loss: nn.Module, config: TrainConfig, device: torch.device, scale_loss: bool) -> None:
        self.batch_loss = batch_loss
        self.weights: list[Tensor] = [weight for weight in batch_loss.parameters() if weight.requires_grad]
        self.rate = torch.tensor(config.lr, device=device)
        self.optimizer = _optimizer(self.weights, self.rate, config)
        self.scaler = torch.amp.GradScaler(device.type, enabled=scale_loss)
        self._sharpness = config.sharpness

    def state(self) -> list[list[Tensor]]:
        moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        changing = [*self.batch_loss.buffers(), *moments]
        counters = [tensor for tensor in changing if not tensor.ndim]
        return [self.weights, [tensor for tensor in changing if tensor.ndim], counters]

    def state_dict(self) -> dict:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict) -> None:
        """Only the moments are taken over: the settings suit this device, and hold `rate`."""
        settings = [dict(group) for group in self.optimizer.param_groups]
        self.optimizer.load_state_dict(state["optimizer"])
        self.optimizer.param_groups = settings
        self.scaler.load_state_dict(state["scaler"])

    def _backward(self, batch: Batch) -> Tensor:
        loss = self.batch_loss(batch)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        return loss.detach()

    @torch.no_grad()
    def _backward_from_uphill(self, batch: Batch) -> None:
        """Running statistics are put back too, since they must describe the weights that stay."""
        slopes = {weight: weight.grad for weight in self.weights if weight.grad is not None}
        length = nn.utils.get_total_norm(list(slopes.values())).clamp(min=1e-12)
        before = [(tensor, tensor.clone()) for tensor in (*slopes, *self.batch_loss.buffers())]
        torch._foreach_add_(list(slopes), torch._foreach_mul(list(slopes.values()), self._sharpness / length))
        with torch.enable_grad():
            self._backward(batch)
        for tensor, value in before:
            tensor.copy_(value)

    def __call__(self, batch: Batch) -> Tensor:
        loss = self._backward(batch)
        if self._sharpness:
            self._backward_from_uphill(batch)
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.weights, _CLIP, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss


class CompiledUpdate:
    """The update with the network's small kernels fused by `torch.compile`, if its first step gets through."""

    def __init__(self, update: Update, eager: BatchLoss) -> None:
        self._update = update
        self._untried: BatchLoss | None = eager
        update.batch_loss = BatchLoss(torch.compile(eager.network, dynamic=False), eager.objective)  # type: ignore[arg-type]

    def __call__(self, batch: Batch) -> Tensor:
        eager, self._untried = self._untried, None
        if eager is not None:
            say("Compiling the network for a long run, which takes about a minute.")
            try:
                return self._update(batch)
            except Exception as error:  # such as for want of a C compiler
                say(f"Training goes on without torch.compile: {brief(error)}")
                self._update.batch_loss = eager
        return self._update(batch)
