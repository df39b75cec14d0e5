"""Kinds of model, and of precision and input."""

import copy
import math

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from support.eager import program
from support.steps import adam, descend, labels, minimising, mlp
from torch import nn, optim
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils.checkpoint import checkpoint_sequential


@program
def test_packed_sequences():
    table, reader, head = (
        nn.Embedding(9, 3, padding_idx=0),
        nn.LSTM(3, 4, bidirectional=True, batch_first=True),
        nn.Linear(8, 9),
    )

    def loss():
        tokens = rnn.pad_sequence([labels(8, n) + 1 for n in (2, 4, 3)], batch_first=True)
        packed = rnn.pack_padded_sequence(table(tokens), (tokens != 0).sum(1), True, enforce_sorted=False)
        out, (last, _) = reader(packed)
        logits = head(rnn.pad_packed_sequence(out, batch_first=True)[0])
        return F.cross_entropy(logits.transpose(1, 2), tokens, ignore_index=0) + last.mean()

    return minimising(loss, table, reader, head)


@program
def test_decoder_with_attention_that_feeds_on_its_guesses():
    table, encoder, cell, head = (
        nn.Embedding(7, 4),
        nn.GRU(4, 4, 2, dropout=0.2),
        nn.LSTMCell(8, 4),
        nn.Linear(4, 7),
    )

    def loss():
        source, target = labels(7, 4, 3), labels(7, 3, 3)
        memory, hidden = encoder(table(source))
        state, token, outputs = (hidden[-1], torch.zeros(3, 4)), target[0], torch.zeros(3, 3, 7)
        for t in range(3):
            scores = (memory * state[0]).sum(2)
            scores.data.masked_fill_(source == 0, -1e4)
            state = cell(
                torch.cat([table(token), torch.einsum("tb,tbh->bh", scores.softmax(0), memory)], 1), state
            )
            outputs[t] = head(state[0])
            token = outputs[t].argmax(1)
        return F.cross_entropy(outputs[1:].view(-1, 7), target[1:].view(-1))

    return minimising(loss, table, encoder, cell, head)


@program
def test_encoder_and_decoder_with_masks():
    model = nn.Transformer(8, 2, 1, 1, 12, batch_first=True, norm_first=True)

    def loss():
        padding = torch.arange(4) >= labels(3, 2, 1) + 2
        causal = model.generate_square_subsequent_mask(3)
        out = model(
            torch.randn(2, 4, 8),
            torch.randn(2, 3, 8),
            tgt_mask=causal,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        return F.cross_entropy(out.flatten(0, 1), labels(8, 6), label_smoothing=0.1)

    return minimising(loss, model)


@program
def test_shifted_windows_with_mixup_and_drop_path():
    embed, qkv, head, bias = nn.Conv2d(2, 4, 2, 2), nn.Linear(4, 12), nn.Linear(4, 3), nn.Embedding(9, 2)
    relative = labels(9, 4, 4)

    def loss():
        images, y, share = torch.randn(4, 2, 8, 8), F.one_hot(labels(3, 4), 3), torch.rand(())
        images[:, :, 2:5, 1:4] = images.flip(0)[:, :, 2:5, 1:4]
        x = embed(images).permute(0, 2, 3, 1).roll((-1, -1), (1, 2))
        x = x.view(4, 2, 2, 2, 2, 4).transpose(2, 3).reshape(16, 4, 4)
        q, k, v = qkv(F.layer_norm(x, (4,))).reshape(16, 4, 3, 2, 2).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = F.scaled_dot_product_attention(q, k, v, bias.weight[relative].permute(2, 0, 1))
        x = x + mixed.transpose(1, 2).reshape(16, 4, 4) * x.new_empty(16, 1, 1).bernoulli_(0.8).div_(0.8)
        return F.cross_entropy(head(x.view(4, -1, 4).mean(1)), share * y + (1 - share) * y.flip(0))

    return minimising(loss, embed, qkv, head, bias)


@program(delegates="topk")
def test_mixture_of_experts():
    gate, experts = nn.Linear(4, 3), nn.ModuleList(mlp(4, 4) for _ in range(3))

    def loss():
        x = torch.randn(6, 4)
        best, chosen = gate(x).topk(2)
        shares = torch.zeros(6, 3).scatter(1, chosen, best.softmax(1))
        return (torch.stack([expert(x) for expert in experts], 2) @ shares[..., None]).square().mean()

    return minimising(loss, gate, experts)


@program(breaks=True, delegates="index index_put native_layer_norm")
def test_experts_that_get_no_tokens():
    gate, experts = (
        nn.Linear(4, 5),
        nn.ModuleList(nn.Sequential(mlp(4, 4), nn.LayerNorm(4)) for _ in range(5)),
    )

    def loss():
        x = torch.randn(3, 4)
        share, chosen = gate(x).softmax(1).max(1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            (rows,) = torch.where(chosen == number)
            out.index_add_(0, rows, expert(x[rows]) * share[rows, None])
        return (out - x).square().mean()

    return minimising(loss, gate, experts)


@program(delegates="scatter_reduce")
def test_graph_attention():
    project, score = nn.Linear(3, 4), nn.Linear(8, 1, bias=False)

    def loss():
        h, (source, target) = project(torch.randn(6, 3)), labels(6, 2, 14)
        logits = F.leaky_relu(score(torch.cat([h[source], h.index_select(0, target)], 1))).squeeze(1)
        peaks = logits.new_zeros(6).scatter_reduce(0, target, logits.detach(), "amax", include_self=False)
        weights = (logits - peaks[target]).exp()
        weights = weights / torch.zeros(6).scatter_add_(0, target, weights)[target]
        scale = torch.zeros(6).index_add_(0, target, torch.ones(14)).pow(-0.5)
        scale[scale == math.inf] = 0
        out = torch.zeros(6, 4).index_add(0, target, weights[:, None] * h[source]) * scale[:, None]
        return F.nll_loss(out.log_softmax(1), labels(4, 6))

    return minimising(loss, project, score)


@program
def test_segmentation_with_dice_and_focal_losses():
    down = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding="same", bias=False),
        nn.InstanceNorm2d(4, affine=True),
        nn.PReLU(4),
        nn.Dropout2d(0.2),
        nn.MaxPool2d(3, 2, 1),
    )
    up = nn.Conv2d(6, 3, 3, padding=2, dilation=2)

    def loss():
        x, y = torch.randn(2, 2, 6, 6), labels(3, 2, 6, 6)
        logits = up(
            torch.cat([x, F.interpolate(down(x), x.shape[2:], mode="bilinear", align_corners=True)], 1)
        )
        truth, p = torch.zeros_like(logits).scatter_(1, y[:, None], 1), logits.softmax(1)
        each = F.cross_entropy(logits, y, torch.tensor([1.0, 2.0, 0.5]), reduction="none")
        variation = p.diff(dim=2).abs().mean()
        return (
            ((1 - (-each).exp()) ** 2 * each).mean()
            - (2 * (p * truth).sum((2, 3)) / (p + truth).sum((2, 3))).mean()
            + variation
        )

    return minimising(loss, down, up)


@program
def test_boxes_decoded_in_place():
    model = mlp(3, 5)

    def loss():
        raw = model(torch.randn(4, 3))
        boxes, truth = raw.new_empty(4, 4), torch.rand(4, 4).cumsum(1)
        boxes[:, :2] = raw[:, :2].sigmoid()
        boxes[:, 2:] = boxes[:, :2] + raw[:, 2:4].exp()
        boxes[..., 0::2].clamp_(0, 2)
        boxes[:, [1, 3]] *= 0.9
        sides = (
            torch.min(boxes[:, None, 2:], truth[:, 2:]) - torch.max(boxes[:, None, :2], truth[:, :2])
        ).clamp(min=0)
        overlap = sides.prod(2).max(1).values
        return (
            F.binary_cross_entropy_with_logits(
                raw[:, 4], overlap.detach().clamp(0, 1), pos_weight=torch.tensor(2.0)
            )
            - overlap.mean()
        )

    return minimising(loss, model)


@program
def test_radiance_field():
    field = mlp(12, 8, 4, activation=nn.ReLU)

    def loss():
        depths = torch.sort(torch.linspace(0, 1, 5) + torch.rand(3, 5) / 5, -1).values
        points = (depths[..., None] * torch.randn(3, 1, 3))[..., None] * 2.0 ** torch.arange(2)
        raw = field(torch.cat([points.sin(), points.cos()], -1).flatten(-2))
        gaps = torch.cat([depths[:, 1:] - depths[:, :-1], torch.Tensor([1e10]).expand(3, 1)], -1)
        alpha = 1 - torch.exp(-F.relu(raw[..., 3]) * gaps)
        weights = alpha * torch.cumprod(torch.cat([torch.ones(3, 1), 1 - alpha + 1e-10], -1), -1)[:, :-1]
        return F.mse_loss((weights[..., None] * raw[..., :3].sigmoid()).sum(-2), torch.rand(3, 3))

    return minimising(loss, field)


@program
def test_conditional_random_field():
    emit, moves = nn.Linear(3, 4), nn.Embedding(4, 4)

    def loss():
        scores, tags, mask = (
            emit(torch.randn(4, 2, 3)),
            labels(4, 4, 2),
            torch.arange(4)[:, None] < torch.tensor([4, 2]),
        )
        total, gold = scores[0], scores[0, torch.arange(2), tags[0]]
        for t in range(1, 4):
            total = torch.where(
                mask[t, :, None],
                torch.logsumexp(total[:, :, None] + moves.weight + scores[t, :, None], 1),
                total,
            )
            gold += (moves.weight[tags[t - 1], tags[t]] + scores[t, torch.arange(2), tags[t]]) * mask[t]
        return (total.logsumexp(1) - gold).mean()

    return minimising(loss, emit, moves)


@program
def test_pruned_and_normalised_weights_with_checkpoints():
    model = nn.Sequential(
        prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5),
        nn.Dropout(0.2),
        parametrizations.weight_norm(nn.Linear(4, 4)),
        nn.Mish(),
        nn.Linear(4, 2),
    )
    return minimising(
        lambda: checkpoint_sequential(model, 2, torch.randn(5, 4), use_reentrant=False).var(), model
    )


@program(tolerance=0.05)
def test_autocast_over_convolution_and_attention():
    stem = nn.Sequential(
        nn.Conv2d(2, 8, 3, bias=False), nn.BatchNorm2d(8), nn.GELU(), nn.AvgPool2d(2), nn.Flatten(2)
    )
    block, head = nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True), nn.Linear(8, 3)

    @torch.autocast("cpu")
    def loss():
        return F.cross_entropy(head(block(stem(torch.randn(4, 2, 6, 6)).mT).mean(1)), labels(3, 4))

    step, *_ = minimising(loss, stem, block, head)
    return step, head


@program(tolerance=0.05)
def test_bfloat16_weights_with_a_float32_master_copy():
    model = nn.Sequential(nn.Embedding(6, 4), nn.RMSNorm(4), mlp(4, 6)).bfloat16()
    master = copy.deepcopy(model).float()
    optimizer = adam(master)

    def step():
        model.zero_grad()
        loss = F.cross_entropy(model(labels(6, 8)).float(), labels(6, 8))
        loss.backward()
        for low, high in zip(model.parameters(), master.parameters()):
            high.grad = low.grad.float()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(list(model.parameters()), list(master.parameters()))
        return loss

    return step, model, master


@program(delegates="convolution convolution_backward native_layer_norm")
def test_a_batch_with_no_rows():
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(9, 3), nn.LayerNorm(3))

    def loss():
        empty, full = model(torch.randn(0, 2, 4)), model(torch.randn(2, 2, 4))
        return (
            F.cross_entropy(empty, labels(3, 0), reduction="sum")
            + torch.cat([torch.tensor([]), empty, full]).sin().sum()
        )

    return minimising(loss, model)


@program
def test_langevin_sampling_of_an_energy_model():
    energy = mlp(2, 6, 1, activation=nn.SiLU)

    def loss():
        x = torch.rand(5, 2).requires_grad_()
        energy.requires_grad_(False).eval()
        for _ in range(2):
            x.data.add_(torch.empty_like(x).normal_(0, 0.01))
            energy(x).sum().backward()
            x.data.add_(x.grad.data.clamp_(-0.1, 0.1), alpha=-1)
            x.grad.detach_()
            x.grad.zero_()
        energy.requires_grad_(True).train()
        return energy(torch.randn(5, 2)).mean() - energy(x.detach()).square().mean()

    return minimising(loss, energy)


class Adjoint(torch.autograd.Function):
    """Keeps no activations, and differentiates inside its own backward."""

    @staticmethod
    def forward(ctx, field, x, *weights):
        ctx.field = field
        ctx.save_for_backward(x)
        return x + 0.1 * field(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return None, *torch.autograd.grad(x + 0.1 * ctx.field(x), (x, *ctx.field.parameters()), grad)


@program
def test_neural_ode_with_an_adjoint():
    field = mlp(2, 5, 2)

    def loss():
        x = torch.randn(4, 2)
        for _ in range(3):
            x = Adjoint.apply(field, x, *field.parameters())
        return F.huber_loss(x, torch.ones(4, 2))

    return minimising(loss, field)


@program
def test_private_gradients_from_hooks():
    model, kept = mlp(3, 4, 2), {}
    for layer in model[::2]:
        layer.register_forward_hook(lambda layer, inputs, _: kept.update({layer: inputs[0].detach()}))
        layer.register_full_backward_hook(
            lambda layer, _, grads: kept.update({layer: torch.einsum("no,ni->noi", grads[0], kept[layer])})
        )
    optimizer = adam(model)

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(torch.randn(5, 3)), labels(2, 5), reduction="sum").backward()
        for layer, each in kept.items():
            factor = (1 / each.flatten(1).norm(2, dim=1)).clamp(max=1.0)
            layer.weight.grad = torch.einsum("n,n...", factor, each) + torch.normal(
                0, 0.1, layer.weight.shape
            )
        optimizer.step()

    return step, model, optimizer


@program
def test_metrics_and_a_schedule_inside_the_step():
    model, confusion, totals = mlp(4, 3), torch.zeros(3, 3, dtype=torch.long), torch.zeros(2)
    optimizer = adam(model)
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    average = optim.swa_utils.AveragedModel(model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.9))

    def step():
        logits, y = model(torch.randn(8, 4)), labels(3, 8)
        loss = descend(optimizer, F.cross_entropy(logits, y))
        schedule.step()
        average.update_parameters(model)
        _, guess = torch.max(logits.data, 1)
        confusion.index_put_((y, guess), torch.tensor(1), accumulate=True)
        totals[0] += guess.eq(y).sum()
        totals[1] += loss * len(y)
        accuracy = (guess == y).float().mean()
        return {"loss": loss.item(), "accuracy": accuracy.item()}

    return step, model, average, confusion, totals


@program(delegates="sort")
def test_masked_autoencoder():
    model = mlp(4, 4)

    def loss():
        patches = F.unfold(torch.randn(2, 1, 12, 12), 2, stride=2).mT
        order = torch.rand(2, 36).argsort(1)
        seen = model(patches.gather(1, order[:, :9, None].repeat(1, 1, 4)))
        whole = torch.cat([seen, seen.mean(1, True).expand(-1, 27, -1)], 1).take_along_dim(
            order.argsort(1)[..., None], 1
        )
        return (whole - patches).square().mean()

    return minimising(loss, model)


@program(delegates="affine_grid_generator grid_sampler_2d grid_sampler_2d_backward")
def test_spatial_transformer():
    locate = mlp(16, 6)

    def loss():
        x = torch.randn(2, 1, 4, 4)
        grid = F.affine_grid(locate(x.flatten(1)).view(2, 2, 3), x.size(), align_corners=False)
        return F.mse_loss(F.grid_sample(x, grid, align_corners=False), x)

    return minimising(loss, locate)


@program(delegates="linalg_cholesky_ex _linalg_check_errors linalg_solve_triangular")
def test_gaussian_process_likelihood():
    features = mlp(2, 3).double()

    def loss():
        z = features(torch.randn(5, 2).double())
        kernel = (-(z[:, None] - z).square().sum(2)).exp() + torch.eye(5) * 0.5
        return -D.MultivariateNormal(z[:, 0], kernel).log_prob(torch.randn(5).double())

    return minimising(loss, features)


def hugging_face(kind, inputs=dict, task="ForCausalLM", **options):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 20,
        "hidden_size": 8,
        "intermediate_size": 12,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = getattr(transformers, kind + task)(
        getattr(transformers, kind + "Config")(**sizes | options)
    ).train()

    def loss():
        tokens = labels(17, 2, 5) + 3
        mask = (torch.arange(5) < torch.tensor([[5], [3]])).long()
        return model(
            **inputs(input_ids=tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100))
        ).loss

    return minimising(loss, model)


@program
def test_t5():
    return hugging_face(
        "T5", task="ForConditionalGeneration", d_kv=4, d_ff=12, num_decoder_layers=1, decoder_start_token_id=0
    )


@program
def test_bart():
    return hugging_face(
        "Bart",
        task="ForConditionalGeneration",
        d_model=8,
        decoder_layers=1,
        decoder_attention_heads=2,
        decoder_ffn_dim=8,
        encoder_ffn_dim=8,
    )


@program
def test_roberta():
    return hugging_face("Roberta", task="ForMaskedLM")


@program
def test_qwen3():
    return hugging_face("Qwen3", num_key_value_heads=1, head_dim=4)


@program
def test_gemma2():
    return hugging_face("Gemma2", num_key_value_heads=1, head_dim=4, sliding_window=3)


@program(delegates="topk histc _grouped_mm sort")
def test_mixtral():
    return hugging_face("Mixtral", num_key_value_heads=1, num_local_experts=3)


@program
def test_mamba():
    return hugging_face("Mamba", state_size=2)


@program
def test_vit():
    return hugging_face(
        "ViT",
        lambda **_: {"pixel_values": torch.randn(2, 3, 8, 8), "labels": labels(2, 2)},
        "ForImageClassification",
        image_size=8,
        patch_size=4,
    )
