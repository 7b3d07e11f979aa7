"""Two scripts, through record and replay."""

import pytest

SPLIT_MATMUL = """
    def forward(self, x):
        return F.linear(x[:, 4:], self.weight[:, 4:], self.bias) + F.linear(x[:, :4], self.weight[:, :4])
    nn.Linear.forward = forward
"""  # noqa: E501
ACCUMULATE = """
    def train(step, x, y):
        optimizer.zero_grad()
        for part, target in zip(x.chunk(2), y.chunk(2)):
            (F.cross_entropy(model(part), target) * SHARE).backward()
        optimizer.step()
"""
NO_DROPOUT = "model[2].p = 0"
CUSTOM_KERNEL = """
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x.clone()
            y.numpy()[...] *= FACTOR
            return y

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    model[3].forward = Scale.apply
"""


def test_the_same_script_is_identical(scripts):
    answer = scripts.against("").is_("identical", "3 training steps")
    assert len(answer.report["coverage"]["phases"]) == 6 and not answer.report["notes"]


@pytest.mark.parametrize(
    "change",
    [
        SPLIT_MATMUL,
        "optimizer_of = lambda: torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)",
        "F.cross_entropy = lambda z, y: (z.logsumexp(-1) - z.gather(1, y[:, None])[:, 0]).mean()",
        "SHARE = 0.5" + ACCUMULATE.replace("\n    ", "\n"),
        "model.forward = torch.autocast('cpu', torch.bfloat16)(model.forward)",
    ],
    ids=["matmul", "fused", "loss", "accumulate", "autocast"],
)
def test_harmless_changes_are_rounding(scripts, change):
    scripts.against("", change).is_("rounding")


@pytest.mark.parametrize(
    ("change", "place", "words"),
    [
        ("model[1].eps = 1e-6", (0, "forward", "1"), "eps 1e-05 -> 1e-06"),
        ("model[2].p = 0.101", (0, "forward", "2"), "p 0.1 -> 0.101"),
        ("model[3].forward = lambda x: x.tanh().detach()", (0, "backward", "3"), "is missing"),
        ("model[4].bias.data += 1e-3", (0, "state", "4"), "4.bias is off"),
        (
            "optimizer_of = lambda: torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-7)",
            (0, "update", None),
            "eps 1e-08 -> 1e-07",
        ),
        (
            "plain = batch; batch = lambda step: plain(step % 2)",
            (2, "data", None),
            "the batch at step 2 is the one from step 0",
        ),
        (
            "plain = batch; batch = lambda step: (plain(step)[0], plain(step)[1].roll(1))",
            (0, "data", None),
            "the target differs",
        ),
        (
            "plain = batch; batch = lambda step: [part[:4] for part in plain(step)]",
            (0, "data", None),
            "4 rows in all",
        ),
        ("torch.manual_seed(1)", (0, "state", None), "the generator is in another state"),
        (
            "model[3].forward = lambda x: x.tanh() if step < 1 else x.no_such_method()",
            (1, "forward", "3"),
            "no_such_method",
        ),
    ],
    ids=lambda value: "-".join(map(str, value)) if isinstance(value, tuple) else "",
)
def test_a_bug_is_placed(scripts, change, place, words):
    scripts.against("", change).finds(place, words=words)


def test_two_bugs_among_rounding_are_two_findings(scripts):
    bugs = (
        "model[1].eps = 1e-6; model[3].forward = lambda x: (x * 1.001 - x.detach() * 0.001).tanh()"
    )
    answer = scripts.against("", SPLIT_MATMUL, bugs)
    answer.finds((0, "forward", "1"), (0, "backward", "3"))


def test_a_change_between_two_steps_is_found(scripts):
    clamp = """
        plain = train
        def train(*args):
            plain(*args)
            model[0].weight.data.clamp_(-0.3, 0.3)
    """
    scripts.against("", clamp).finds((1, "state", "0"), words="between two steps")


def test_parts_that_are_summed_are_found(scripts):
    answer = scripts.against("", "SHARE = 1", ACCUMULATE)
    answer.finds((0, "loss", None))


def test_a_whole_batch_is_matched_with_recorded_parts(scripts):
    scripts.record(NO_DROPOUT, "SHARE = 0.5", ACCUMULATE)
    scripts.replay(NO_DROPOUT).is_("rounding")
    scripts.replay(NO_DROPOUT, "model[1].eps = 1e-6").finds((0, "forward", "1"))
    scripts.replay(NO_DROPOUT, "SHARE = 0.5", ACCUMULATE).is_("identical")


def test_dropout_cannot_be_shared_with_recorded_parts(scripts):
    scripts.record("SHARE = 0.5; model[3] = nn.Dropout()", ACCUMULATE)
    scripts.replay("model[3] = nn.Dropout()").is_("inconclusive", "random numbers")


def test_a_wrapped_and_renamed_model_is_paired(scripts):
    wrapped = "model = nn.Sequential(model[:2], model[2:]); model[0][1].eps = 1e-6"
    scripts.against("", wrapped).finds((0, "forward", "1"), words="in the candidate it is 0.1")


def test_ignored_differences_are_a_note(scripts):
    scripts.record()
    changes = "model[1].eps = 1e-6; torch.manual_seed(1)"
    answer = scripts.replay(changes, options=("--ignore", "1", "--ignore", "generator"))
    answer.is_("rounding", "ignored on request")


def test_a_change_behind_the_tapes_back_is_not_cleared(scripts):
    scripts.record("FACTOR = 1.5", CUSTOM_KERNEL)
    scripts.replay("FACTOR = 1.5", CUSTOM_KERNEL).is_("identical")
    scripts.replay("FACTOR = 1.52", CUSTOM_KERNEL).finds((0, "forward", "3"))
    scripts.replay("FACTOR = 1.50005", CUSTOM_KERNEL).is_("inconclusive", "3")


def test_a_kernel_fault_that_the_tape_lacks_is_no_flip(scripts):
    scripts.record("FACTOR = 1", CUSTOM_KERNEL)
    scripts.replay("FACTOR = 1.0001", CUSTOM_KERNEL).finds((0, "forward", "3"))


def test_a_compiled_script_is_judged_at_its_outer_tensors(scripts):
    compiled = "model = torch.compile(model, backend='aot_eager')"
    scripts.record(NO_DROPOUT)
    scripts.replay(NO_DROPOUT, SPLIT_MATMUL, compiled).is_("rounding")
    scripts.replay(NO_DROPOUT, "model[1].eps = 1e-3", compiled).finds((0, "forward", ""))


def test_two_models_that_step_in_turn(scripts):
    gan = """
        critic = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(0.2), nn.Linear(8, 1))
        other = torch.optim.SGD(critic.parameters(), lr=0.1)
        def train(step, x, y):
            other.zero_grad()
            (critic(model(x).detach()).mean() - critic(x[:, :4]).mean()).backward()
            other.step()
            optimizer.zero_grad()
            (-critic(model(x)).mean()).backward()
            optimizer.step()
    """
    scripts.against(gan).is_("identical", "6 training steps")
    scripts.replay(gan, SPLIT_MATMUL.replace("4", "2")).is_("rounding")
    scripts.replay(gan, "critic[1].negative_slope = 0.21").finds((0, "forward", "Sequential_2.1"))


def test_an_optimizer_with_a_closure(scripts):
    lbfgs = """
        optimizer_of = lambda: torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)
        def train(step, x, y):
            def closure():
                optimizer.zero_grad()
                (loss := F.cross_entropy(model(x), y)).backward()
                return loss
            optimizer.step(closure)
    """
    scripts.against(lbfgs).is_("identical", "3 training steps")
    scripts.replay(lbfgs, "model[1].eps = 1e-6").finds((0, "forward", "1"))


def test_inference(scripts):
    infer = """
        optimizer_of = lambda: None
        @torch.inference_mode()
        def train(step, x, y):
            model.eval()(x)
    """
    assert "3 calls of the model" in scripts.record(infer).stderr
    scripts.replay(infer, SPLIT_MATMUL).is_("rounding", "3 steps")
    scripts.replay(infer, "model[1].eps = 1e-6").finds((0, "forward", "1"))
    scripts.replay().is_("inconclusive", "of inference")


@pytest.mark.parametrize("gradients", ["no_grad", "enable_grad"])
def test_evaluation_around_the_steps_is_no_step(scripts, gradients):
    evaluate = f"""
        @torch.{gradients}()
        def before():
            for number in range(12):
                model.eval()(batch(number)[0])
            model.train()
        plain = train
        def train(*args):
            plain(*args)
            before()
    """
    assert "3 training steps" in scripts.record(evaluate).stderr
    scripts.replay().is_("identical", "3 training steps")


def test_later_steps_are_reached_by_running_freely(scripts):
    scripts.record("steps = range(6)", options=("--steps", "3:5"))
    scripts.replay("steps = range(6)").is_("identical", "2 training steps", "stopped the script")
    scripts.replay("steps = range(6); model[1].eps = 1e-6").finds(
        (3, "forward", "1"), words="were not judged"
    )
    scripts.replay("steps = range(2)").is_("inconclusive", "ended before step 3")
    scripts.replay("steps = range(-2, 1), range(3, 6); steps = [*steps[0], *steps[1]]").is_(
        "inconclusive", "far from the trace's"
    )


def test_a_shorter_script_does_not_agree(scripts):
    answer = scripts.against("", "steps = range(1)").is_("inconclusive", "steps 1 to 2 were not")
    assert answer.report["coverage"]["unseen"] == ["later-steps"]
    accepted = scripts.replay("steps = range(2)", options=("--ignore", "later-steps"))
    assert "nothing matches" not in accepted.is_("identical", "step 2 was not compared").text
    scripts.replay("steps = range(1); model[1].eps = 1e-6").finds((0, "forward", "1"))


def test_a_script_that_dies_has_diverged(scripts):
    dies = "plain = batch; batch = lambda step: plain(step) if step < 2 else os._exit(9)"
    scripts.against("", dies).finds((2, "state", None), words="exited with 9")


def test_a_script_that_stops_stepping_does_not_agree(scripts):
    answer = scripts.against("", "train = lambda step, x, y: model(x).sum().backward()")
    answer.finds((0, "update", None), words="no optimizer's step")
    leaves = "model[3].forward = lambda x: x.tanh() if step < 1 else sys.exit()"
    scripts.replay(leaves).is_("inconclusive", "ended in step 1")


def test_labels_on_tensors_pass_the_hooks(scripts):
    labelled = """
        def label(x):
            y = x.tanh()
            y.scale = SCALE
            return y
        model[3].forward = label
        plain = model[4].forward
        model[4].forward = lambda x: plain(x) * x.scale
    """
    scripts.record("SCALE = 3", labelled)
    scripts.replay("SCALE = 9", labelled).finds((0, "forward", "4"))


def test_a_layer_that_passes_its_input_on_matches_one_that_copies(scripts):
    copies = "model[2].forward = torch.clone"
    scripts.record(NO_DROPOUT)
    scripts.replay(NO_DROPOUT, copies, SPLIT_MATMUL).is_("rounding")
    scripts.record(NO_DROPOUT, copies, trace="copies")
    scripts.replay(NO_DROPOUT, SPLIT_MATMUL, trace="copies").is_("rounding")


def test_a_reference_that_is_not_finite_is_inconclusive(scripts):
    scripts.against("model[0].bias.data[0] = float('nan')").is_("inconclusive", "not finite")


def test_the_environment_is_listed(scripts):
    answer = scripts.against("", "torch.backends.mkldnn.enabled = False")
    assert "the environment differs: mkldnn.enabled True -> False" in answer.text


@pytest.mark.parametrize("arguments", ["x", "x, y"])
def test_a_loss_that_moves_out_of_the_model(scripts, arguments):
    model = """
        class Net(nn.Sequential):
            def forward(self, x, y=None):
                z = super().forward(x)
                return {"logits": z} | ({} if y is None else {"loss": F.cross_entropy(z, y)})
        model = Net(*model)
        def train(step, x, y):
            optimizer.zero_grad()
            loss(x, y).backward()
            optimizer.step()
    """
    inside = "loss = lambda x, y: model(x, y)['loss']"
    outside = f"loss = lambda x, y: F.cross_entropy(model({arguments})['logits'], y, MORE)"
    same, smoothed = (outside.replace("MORE", more) for more in ("", "label_smoothing=0.01"))
    scripts.record(model, inside)
    scripts.replay(model, same, SPLIT_MATMUL).is_("rounding")
    scripts.replay(model, smoothed).finds((0, "loss", None))
    scripts.record(model, same, trace="outside")
    scripts.replay(model, inside, SPLIT_MATMUL, trace="outside").is_("rounding")


def step_of(*lines):
    return "\n    ".join(["def train(step, x, y):", *lines, "optimizer.step()"])


ZERO, BACKWARD = "optimizer.zero_grad()", "F.cross_entropy(model(x), y).backward()"
TWICE = (
    ZERO,
    "z = model(x)",
    "(F.cross_entropy(z, y) * SHARE).backward(retain_graph=True)",
    "(F.cross_entropy(z, y) * (1 - SHARE) + MORE * z.sum()).backward()",
)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (step_of(BACKWARD), (1, "backward", None)),
        (step_of("model[:4].zero_grad()", BACKWARD), (1, "backward", None)),
        (step_of(ZERO, BACKWARD, "model[1].zero_grad()"), (0, "backward", None)),
        ("model[3].forward = lambda x: x.tanh().detach()", (0, "backward", "3")),
        ("model[0].requires_grad_(False)", (0, "backward", "0")),
        ("model[4].requires_grad_(False)", (0, "backward", "4")),
        ("SHARE, MORE = 1, 0.01\n" + step_of(*TWICE), (0, "loss", None)),
    ],
    ids=["no-zero", "part-zero", "dropped", "detach", "frozen-first", "frozen-last", "second-pass"],
)
def test_a_gradient_that_only_one_side_has(scripts, change, expected):
    scripts.record()
    scripts.replay(change).finds(expected)
    scripts.record(change, trace="changed")
    scripts.replay(trace="changed").finds(expected)


@pytest.mark.parametrize(
    "road",
    [
        "SHARE, MORE = 0.25, 0\n" + step_of(*TWICE),
        step_of(
            "weights = [*model.parameters()]",
            "gradients = torch.autograd.grad(F.cross_entropy(model(x), y), weights)",
            "for weight, gradient in zip(weights, gradients): weight.grad = gradient",
        ),
    ],
    ids=["two-passes", "autograd.grad"],
)
def test_another_road_to_the_same_gradients(scripts, road):
    scripts.against("", road, SPLIT_MATMUL).is_("rounding")
    scripts.record(road, trace="other")
    scripts.replay(SPLIT_MATMUL, trace="other").is_("rounding")


DCGAN = """
    critic = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(0.2), nn.Linear(8, 1))
    other, together = torch.optim.SGD(critic.parameters(), lr=0.1), False
    def train(step, x, y):
        other.zero_grad()
        fake = model(x)
        losses = F.softplus(-critic(x[:, :4])).mean(), F.softplus(critic(fake.detach())).mean()
        for loss in [sum(losses)] if together else losses:
            loss.backward()
        other.step()
        optimizer.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        optimizer.step()
"""


def test_fakes_that_serve_both_turns(scripts):
    split = SPLIT_MATMUL.replace("4", "2")
    scripts.against(DCGAN, split).is_("rounding", "3 training steps")
    wrong = "model[3].forward = lambda x: x.tanh() + 0.01 * (x - x.detach())"
    scripts.replay(DCGAN, wrong).finds((0, "backward", "Sequential.3"))
    scripts.replay(DCGAN, "together = True", split).is_("rounding")
    scripts.record(DCGAN, "together = True", trace="together")
    scripts.replay(DCGAN, split, trace="together").is_("rounding")


def test_a_batch_that_is_computed_another_way(scripts):
    scaled = "made = batch; batch = lambda step: (made(step)[0] {}, made(step)[1])".format
    scripts.record(scaled("/ 255"))
    scripts.replay(scaled("* (1 / 255)")).is_("rounding")
    scripts.replay(scaled("/ 255.01")).finds((0, "data", None))


def test_a_lazy_model(scripts):
    lazy = "model[0] = nn.LazyLinear(16); model(batch(0)[0])"
    scripts.against(lazy, SPLIT_MATMUL).is_("rounding", "3 training steps")


def test_a_target_that_is_computed_another_way(scripts):
    regress = step_of(ZERO, "F.mse_loss(model(x), target(x)).backward()")
    early = "made = train; train = lambda s, x, y: [globals().update(t=x[:, :4] {}), made(s, x, y)]"
    both = regress, "target = lambda x: t"
    scripts.record(*both, early.format("/ 3"))
    scripts.replay(*both, early.format("* (1 / 3)")).is_("rounding")
    scripts.replay(*both, early.format("/ 3.01")).finds((0, "data", None), words="the target")


def test_optimizers_that_step_in_backward(scripts):
    hooks = """
        optimizer_of, RATE = lambda: None, 0.1
        each = {weight: torch.optim.SGD([weight]) for weight in model.parameters()}
        def update(weight):
            each[weight].param_groups[0]["lr"] = RATE
            each[weight].step(), each[weight].zero_grad()
        for weight in each:
            weight.register_post_accumulate_grad_hook(update)
        train = lambda step, x, y: F.cross_entropy(model(x), y).backward()
    """
    scripts.against(hooks, SPLIT_MATMUL).is_("rounding", "3 training steps")
    scripts.replay(hooks, "RATE = 0.101").finds((0, "update", None))
