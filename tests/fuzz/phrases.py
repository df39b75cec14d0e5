"""What random programs are made of. `generate.Blanks` defines the blanks, and fills them to fit.

Nothing here is undefined in eager: no NaN becomes an integer, no write overlaps its own source, and no
element is left unset.
"""


def _lines(text):
    return [
        line.strip().replace(" >> ", "\n    ").replace(" << ", "\n") for line in text.strip().splitlines()
    ]


def _each(template, names):
    return [template.replace("NAME", name) for name in names.split()]


# By feature, since each program uses only some. `{new}` names a result; ">>" indents a line, "<<" does not.
STATEMENTS = {
    "arithmetic": [
        *_each("{new} = {t} NAME {u}", "+ - * * +"),
        *_each("{new} = {t} NAME {number}", "+ - * /"),
        *_each("{new} = {t}.NAME()", "tanh sigmoid sin cos neg square erf"),
        *_each("{new} = F.NAME({t})", "gelu silu softplus elu logsigmoid"),
        *_each("{new} = ({t}.abs() + 0.5).NAME()", "log sqrt rsqrt reciprocal log1p"),
        *_lines("""
            {new} = {number} - {t}
            {new} = {t} / ({u}.square() + 1)
            {new} = {t}.tanh().exp()
            {new} = {t} ** {small}
            {new} = ({t}.abs() + 0.5) ** {number}
            {new} = 2 ** {t}.tanh()
            {new} = {t} * torch.tensor({number})
            {new} = torch.add({t}, {u}, alpha={number})
            {new} = torch.addcmul({t}, {u}, {t}, value={number})
            {new} = torch.lerp({t}, {u}, {number})
            {new} = torch.atan2({t} * 1.0, {u}.square() + 1.0)
        """),
    ],
    "kinks": [
        *_each("{new} = {t}.NAME()", "relu abs sign floor round"),
        *_each("{new} = F.NAME({t})", "leaky_relu hardtanh relu6"),
        *_each("{new} = torch.NAME({t}, {u})", "maximum minimum"),
        *_each("{new} = {t}.NAME({dim}, keepdim={flag})", "amax amin"),
        *_lines("""
            {new} = {t}.clamp(-0.5, {number})
            {new} = {t}.clamp(min={u})
            {new} = F.leaky_relu({t}, {number})
            {new} = F.threshold({t}, {number}, {number})
            {new} = {t}.norm(p={small})
            {new} = torch.where({t} > {u}, {t}, {number})
            {new} = {t}.masked_fill({t} < 0, {number})
            {new}, {other} = {t}.max({dim})
            {new} = {t}.max()
            {new} = {t}.sort(dim={dim}, stable=True).values
        """),
    ],
    # Eager gives these exactly, so the least difference shows.
    "ties": _lines("""
        {other} = {t} * {inexact} << {new} = ({other} - {other}.amax({dim}, keepdim=True)).sign()
        {other} = {t} * {inexact} << {new} = ({other} - {other}.amin({dim}, keepdim=True)).sign()
        {other} = {t} * {inexact} << {new} = ({other} - {other}.min()).detach().sqrt()
        {new} = ({t} * {inexact} - {t}.flip({dim}).flip({dim}).detach() * {inexact}).abs()
        {new} = ({t}.masked_fill({t} < 1, -1e9) * {inexact}).softmax({dim})
        {new} = {t}.narrow({dim}, {place}, 1).expand_as({t}).clone()
        {new} = F.layer_norm({t}[..., :1].detach().expand_as({t}), {t}.shape[-1:], eps=1e-12)
        {new} = torch.stack([{t}, {t}])[..., None].expand(2, *{t}.shape, 13).var(-1, correction=0) == 0
        {new} = {t}.relu().mul(30).cumprod({dim}).clamp(max=2).detach()
        {new} = ({t}.detach() * {extreme}).std(correction=0) / {extreme}
        {new} = ({t}.detach() * {extreme}).softmax({dim})
    """),
    "reductions": [
        *_each("{new} = {t}.NAME({dim}, keepdim={flag})", "sum mean logsumexp"),
        *_each("{new} = {t}.NAME({dim})", "softmax log_softmax cumsum"),
        *_each("{new} = {t}.NAME()", "sum mean norm"),
        *_each("{new} = F.NAME({t}, {u}.expand_as({t}))", "mse_loss smooth_l1_loss"),
        *_lines("""
            {new} = {t}.var({dim}, correction=0)
            {new} = {t}.tanh().prod({dim})
            {new} = F.layer_norm({t}, {t}.shape[-1:], eps=0.1)
            {new} = F.normalize({t}, dim={dim}, eps=0.1)
            {new} = F.cross_entropy({t}, torch.arange(len({t})) % {t}.size(1))
        """),
    ],
    "layers": _lines("""
        {new} = {t} @ {factor}
        {new} = {t} @ {factor}
        {new} = {t}.mT @ {t}
        {new} = F.linear({t}, {factor}.t())
        {new} = layer({row})
        {new} = layer({row})
        {new} = norm({row})
        {new} = torch.einsum("...i,...j->...ij", {t}, {t})
        {new} = F.scaled_dot_product_attention({t}, {t}, {t}, is_causal={flag})
        {new} = F.conv2d({t}[None, None], {u}[None, None], padding=1)[0, 0]
        {new} = F.max_pool2d({t}[None], 2, ceil_mode=True)[0]
        {new} = F.avg_pool1d({t}, 2, 1)
        {new} = F.conv1d({t}, {t}[:2, None].expand(-1, len({t}), -1)[..., :2].tanh(), stride={small} + 1)
        {new} = F.batch_norm({t}, None, None, training=True, eps=0.1)
        {new} = torch.addmm({u}, {t}, {factor}, beta={number}, alpha={number})
        {new} = {row} << for _ in range(3): >> {new} = ({new} @ w1).tanh() @ w1.t()
    """),
    "views": _lines("""
        {new} = {t}.transpose({dim}, -1)
        {new} = {t}.permute({order})
        {new} = {t}.reshape(-1)
        {new} = {t}.flatten().view({t}.shape[::-1])
        {new} = {t}.unsqueeze({dim})
        {new} = {t}.squeeze()
        {new} = {t}.select({dim}, {place})
        {new} = {t}.narrow({dim}, {place}, 1)
        {new} = {t}[1:]
        {new} = {t}[..., :-1]
        {new} = {t}[..., ::2]
        {new} = {t}.expand(2, *{t}.shape)
        {new} = {t}.diagonal()
        {new} = {t}.unfold({dim}, 2, 1) * 2
        {new}, {other} = {t}.chunk(2, {dim})
        {new} = {t}.unbind({dim})[{place}]
        {new} = {t}.contiguous()
        {new} = {t}.view_as({t})
        {new} = {t}.reshape({t}.shape[::-1])
        {new} = {t}.as_strided((1,), (1,))
        {new} = {t}.detach().as_strided({t}.shape, {t}.stride(), 0)
        {new} = {t}.split(2, {dim})[-1]
        {new} = {t}.to({t}.dtype)
        {new} = torch.autograd.Variable({t})
    """),
    "copies": _lines("""
        {new} = {t}.clone()
        {new} = torch.cat([{t}, {u}], {dim})
        {new} = torch.stack([{t}, {u}], {dim})
        {new} = {t}.flip({dim})
        {new} = {t}.roll(1, {dim})
        {new} = {t}.repeat_interleave(2, {dim})
        {new} = {t}.tril()
        {new} = F.pad({t}, (1, 2), value={number})
        {new} = {t}[[{places}]]
        {new} = {t}[index]
        {new} = F.embedding(index, {t})
        {new} = {t}.index_select({dim}, index)
        {new} = {t}.gather({dim}, {t}.argmax({dim}, keepdim=True))
        {new} = {t}.index_add(0, index, {t}[index])
        {new} = torch.full_like({t}, {number})
        {new} = {t}.new_zeros({t}.shape)
        {new} = torch.tensor([{number}, 1.0]).sum()
    """),
    "writes": [
        *_each("{t}.NAME({source})", "add_ sub_ mul_ copy_"),
        *_each("{t}.NAME()", "zero_ neg_ tanh_ relu_ sigmoid_"),
        *_each("{t}.NAME({number})", "mul_ add_ fill_ clamp_"),
        *_lines("""
            {new} = {t}.clone() << {new} += {u}
            {new} = {t} * 2 << {new}[0] = {number}
            {new} = {t} + 1 << {new}[..., 1:].mul_({t}[..., :-1])
            {t}[0] = {t}[-1] * {number}
            {t}[..., ::2] += {number}
            {t}.detach()[state.count % len({t})] = {number}
            {t}.detach()[-1:, ...] = {t}.detach()[None, :1] * 2
            {t}[{t} > 0] = {number}
            {t}[index] = {number}
            {t}.index_add_(0, index, {t}[index])
            {t}.data.mul_(0.5)
            {t}.detach().add_({source}.detach())
            with torch.no_grad(): >> {t}.lerp_({source}, 0.25)
            with torch.no_grad(): >> {leaf}.clamp_(-1, 1)
            with torch.no_grad(): >> {leaf}.sub_({leaf}.grad, alpha=0.1)
            torch.mul({source}, 2, out={t}.detach()) if {t}.shape == {source}.shape else None
            torch._foreach_mul_([{t}.detach()], 0.5)
            {new} = {t}.clone() << {new}.diagonal().zero_()
            {new} = {t}.clone() << {new}.transpose(0, -1)[0].mul_({number})
            {new} = {t}.new_zeros(3, *{t}.shape) << for i in range(3): >> {new}[i] = {new}[i - 1] * 2 + {t}
            {new} = {t}.clone() << {other} = {new}[0] << {new}.mul_({u})
            {new} = F.relu({t} * 2, inplace=True)
            {t}.masked_fill_({t} > 0.5, {number})
            {t}.scatter_({dim}, {t}.argmin({dim}, keepdim=True), {number})
            {t}.detach().numpy()[...] *= 2
        """),
    ],
    "layout writes": _lines("""
        {local}.t_()
        {local}.unsqueeze_(0)
        {local}.transpose_(0, -1)
        {local}.squeeze_()
        {leaf}.data = {leaf}.data * 0.5
        {leaf}.grad = torch.ones_like({leaf})
        {leaf}.grad = None
        {leaf}.grad.mul_({number})
        {local}.data = {local}.data.flip(0)
        {new} = F.pad({t}.detach().flatten(), (0, 1)).resize_(1)
        {new} = {t}.new_zeros(0).set_({t}.detach())
        {leaf}.requires_grad_(False) << {new} = {leaf} * {earlier}.sum() << {leaf}.requires_grad_(True)
    """),
    "dtypes": [
        *_each("{new} = {t}.NAME()", "float double bool"),
        *_each("{new} = {t}.detach().nan_to_num().mul(3).clamp(0, 99).NAME()", "long int byte"),
        *_each("{new} = {t} NAME {u}", "< >= == !="),
        *_lines("""
            {new} = ({t} > 0) & ({u} < 1)
            {new} = {t}.type_as({u}) if {u}.is_floating_point() else {t}
            {new} = {t}.argmax({dim})
            {new} = ({t} > 0).any({dim})
            {new} = {t} // 2
            {new} = {t} % 3
            {new} = ({t} > 0).int().bitwise_left_shift({small}).bitwise_right_shift(1)
        """),
    ],
    "halves": _lines("""
        {new} = {t}.bfloat16()
        {new} = {t}.half()
        {new} = (torch.full_like({t}, {inexact}).bfloat16() - {inexact}).sign()
        with torch.autocast("cpu", torch.bfloat16): >> {new} = {t} @ {factor}
    """),
    "extremes": _lines("""
        {new} = {t}.log()
        {new} = {t}.relu().sqrt()
        {new} = {t} / {u}.relu()
        {new} = {t}.masked_fill({t} > 1, float("-inf"))
        {new} = {t}.nan_to_num(0.0, 2.0, -2.0)
    """),
    "detach": _lines("""
        {new} = {t}.detach()
        {new} = {t}.data
        {new} = {t}.detach().requires_grad_()
        {new} = {t}.detach().clone().requires_grad_()
        {new} = nn.Parameter({t}.detach() * 2)
        {new} = {t} + ({u} - {t}).detach()
        {local}.detach_()
        with torch.no_grad(): >> {new} = {t} * {u}
        with torch.no_grad(): >> {other} = {t}[0] << {new} = {other} * w0.sum() << del {other}
        with torch.no_grad(), torch.enable_grad(): >> {new} = {t} * {u}
        with torch.inference_mode(): >> {new} = {t} * {u}
    """),
    "breaks": _lines("""
        log.append({t}.sum().item())
        log.append({t}.flatten()[:2].tolist())
        log.append(float({t}.detach().numpy().sum()))
        {new} = {t} * {u}.tanh().sum().item()
        {new} = {t} * 2 if {u}.sum() > 0.1 else {t} - 1
        {new} = {t}[{t} > 0.1]
        {new} = torch.from_numpy({t}.detach().numpy())
        {new} = copy.deepcopy({t}.detach())
    """),
    "backward": _lines("""
        {graph}.sum().backward(retain_graph=True)
        {graph}.square().mean().backward(retain_graph={flag})
        {graph}.backward(torch.full_like({graph}, 0.5), retain_graph=True)
        {graph}.sum().backward(inputs=[{leaf}], retain_graph=True)
        {graph}.sin().sum().backward(create_graph=True)
        ({new},) = gradients({graph}.sin().sum(), {leaf}, create_graph=True)
        ({new},) = gradients({graph}.sin().sum(), {earlier}, retain_graph=True)
        {new}, {other} = gradients({graph}.sum(), [{leaf}, w0], None, True, allow_unused=True)
        {new} = {leaf}.grad
        {graph}.sum().backward(retain_graph=True) << {new} = {leaf}.grad * {t}.sum()
        torch.autograd.backward([{graph}.sum(), {earlier}.cos().sum()], retain_graph=True)
        ({new},) = gradients({graph}, {leaf}, {graph}.cos(), create_graph={flag}, retain_graph=True)
    """),
    "hooks": _lines("""
        {whole}.register_hook(lambda grad: grad * {number})
        {whole}.register_hook(lambda grad: log.append(grad.shape))
        {whole}.register_hook(lambda grad: state.seen.add_(grad.detach().sum()).new_ones(grad.shape).to(grad))
        {graph}.retain_grad()
        {new} = Reverse.apply({t})
        {new} = checkpoint(lambda value: F.mish(layer(value)), {row}, use_reentrant=False)
        {new} = checkpoint(F.conv2d, {t}[None, None], {u}[None, None], padding=1, use_reentrant=False)[0, 0]
        {new} = checkpoint(F.scaled_dot_product_attention, *[{t}[None, None]] * 3, use_reentrant=False)[0, 0]
        {new} = checkpoint(lambda value: value.sin() * value, {t}, use_reentrant={flag})
    """),
    "random": _lines("""
        {new} = F.dropout({t}, 0.25)
        {new} = F.dropout({t}, min(abs(state.scale), 1), training=state.flag)
        {new} = {t}[torch.randperm(len({t}))]
        torch.manual_seed(state.count)
        {new} = {t} + torch.randn_like({t})
        {new} = torch.rand({t}.shape)
        {new} = torch.bernoulli({t}.detach().nan_to_num().sigmoid())
        {new} = torch.normal({t}, {u}.detach().nan_to_num().sigmoid(), generator=None)
        {new} = torch.multinomial({t}.nan_to_num().sigmoid() + 0.1, 1)
        {t}.detach().uniform_()
    """),
    "python": _lines("""
        state.count += 1
        state.scale *= 0.9
        {new} = {t} * 2 if state.count % 2 else {t} + 1
        {new} = {t} / (state.count + 1)
        {new} = {t}.roll(state.count)
        {new} = {t}[: state.count + 1]
        {new} = {t} * state.flag
        {new} = {t}.cos() if state.flag else {t}
        {new} = state.carried.sum() + {t}
        state.carried = {t}.detach()
        state.carried = {t}
        log.append(({t}.shape, {t}.requires_grad, {t}.is_leaf, {t}.dtype))
        log.append({leaf}.grad is None)
    """),
    "optimizer": _lines("""
        optimizer.step()
        optimizer.zero_grad(set_to_none={flag})
        optimizer.param_groups[0]["lr"] *= 0.9
        nn.utils.clip_grad_norm_(parameters, 0.5)
        nn.utils.clip_grad_value_(parameters, 0.1)
        optimizer.step(lambda: {graph}.sin().mean().backward(retain_graph=True))
        torch.optim.SGD([{leaf}], lr=0.1, momentum=0.5).step()
        torch.optim.Adam([{leaf}], lr=0.1, eps=0.01).step()
        {new} = next(iter(optimizer.state[w0].values()), w0) * 1
        for p in parameters: >> p.data.mul_(0.99)
    """),
}

# These fail at their line. An index that is still to be computed would fail later, as documented.
ERRORS = _lines("""
    {new} = {t}.view(7, -1)
    {new} = {t} @ {t}.flatten()[:1].expand(11, 2)
    {new} = {t}[99]
    {new} = {t}[torch.tensor([0, 99])]
    {leaf}.add_(1)
    raise ValueError
""")

ACCUMULATED_STEP = "if state.count % 2 == 0:\n    optimizer.step()\n    optimizer.zero_grad()"

# What happens between two calls.
CHANGES = _lines("""
    state.scale = {constant}
    state.flag = not state.flag
    state.count += 1
    optimizer.param_groups[0]["lr"] *= 0.5
    optimizer.param_groups[0]["weight_decay"] = 0.125
    optimizer.zero_grad(set_to_none={flag})
    optimizer.state.clear()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer = torch.optim.Adam(parameters, lr=0.02, eps=0.01)
    optimizer.step()
    {weight}.detach().mul_(0.5)
    {weight}.data = torch.randn({weight}.shape, dtype={weight}.dtype)
    {weight}.requires_grad_(not {weight}.requires_grad)
    {weight}.grad = torch.ones_like({weight})
    {weight} = nn.Parameter({weight}.detach() + 1)
    {weight}.requires_grad and {weight}.register_hook(lambda grad: grad * 0.5)
    {weight}.requires_grad and {weight}.register_post_accumulate_grad_hook(lambda p: log.append(p.shape))
    {weight}.requires_grad and {weight}.square().sum().backward()
    buffer.add_(1)
    buffer = buffer * 2
    index = index.flip(0)
    index[0] = 0
    norm.train(not norm.training)
    layer.register_forward_hook(lambda module, arguments, output: output * 2)
    x = x.transpose(0, -1).contiguous().transpose(0, -1)
    x = torch.cat([x, x])
    x = x.double()
    x = x.detach().requires_grad_()
    x = x * w0.sum()
    y = x
    torch.manual_seed(5)
    torch.set_grad_enabled(not torch.is_grad_enabled())
    observe(plain_step, x, y, names=locals())
    observe(lambda: sum(r.sum() for r in result or () if r is not None).backward(), names=locals())
""")

# A large eps keeps rounding in a gradient of zero from becoming a whole step.
OPTIMIZERS = _lines("""
    SGD(parameters, lr=0.05)
    SGD(parameters, lr=0.05, momentum=0.9, nesterov={flag}, weight_decay=0.01, maximize={flag})
    SGD(parameters, lr=0.05, momentum=0.5, dampening=0.25, foreach={flag})
    Adam(parameters, lr=0.05, eps=0.01)
    Adam(parameters, lr=0.05, eps=0.01, weight_decay=0.1, amsgrad={flag}, maximize={flag}, foreach={flag})
    AdamW(parameters, lr=0.05, eps=0.01, betas=(0.3, 0.8), amsgrad={flag})
    AdamW([dict(params=parameters[:1], lr=0.1), dict(params=parameters[1:])], eps=0.01)
    RMSprop(parameters, lr=0.01, eps=0.01, momentum=0.5, centered={flag})
    Adagrad(parameters, lr=0.05, eps=0.01)
    NAdam(parameters, eps=0.01)
""")

# Ways to make a tensor of a given shape.
LAYOUTS = _lines("""
    torch.randn({shape})
    torch.randn({shape})
    torch.randn({shape})
    torch.randint(-2, 3, {shape}).div(2)
    torch.randn({shape}[::-1]).permute(*reversed(range(len({shape}))))
    torch.randn(*{shape}, 2)[..., 1]
    torch.randn(2, *{shape})[1]
""")
