"""TRL's GRPOTrainer as a second oracle: its advantages, loss and gradient on the same tensors."""

import pytest
import torch

import grpo

trl = pytest.importorskip("trl")
REWARDS = torch.tensor([[2.0, 1, 0, 1], [0.3, 0.3, 0.3, 0.3], [1, 2, 2, 2]])


def make_trainer(tiny, folder, **options):
    import datasets

    options = {"loss_type": "grpo", "max_completion_length": 7} | options
    config = trl.GRPOConfig(
        folder, num_generations=4, per_device_train_batch_size=12, use_cpu=True, bf16=False, report_to="none", **options
    )
    data = datasets.Dataset.from_list([{"prompt": "Which?"}] * 3)
    trainer = trl.GRPOTrainer(tiny("qwen"), lambda **_: REWARDS.flatten().tolist(), config, data)
    trainer.current_gradient_accumulation_steps = 1
    return trainer.model.train() and trainer


def assert_same_loss(trainer, module, beta=0.0):
    generator = torch.Generator().manual_seed(0)
    logp = (-3 * torch.rand(12, 7, generator=generator)).requires_grad_()
    old, ref = (logp.detach() + 0.4 * torch.randn(12, 7, generator=generator) for _ in range(2))
    mask = (torch.arange(7) < torch.randint(1, 8, (12, 1), generator=generator)).long()
    advantages = module.group_advantages(REWARDS).flatten()
    inputs = {"prompt_ids": mask, "prompt_mask": mask, "completion_ids": mask, "completion_mask": mask}
    inputs |= {
        "advantages": advantages,
        "old_per_token_logps": old,
        "ref_per_token_logps": ref,
        "num_items_in_batch": mask.sum(),
    }
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (logp, torch.zeros(12, 7), None)
    theirs = trainer._compute_loss(trainer.model, inputs)
    ours = module.grpo_loss(logp, old, advantages, mask, beta=beta, ref_logp=ref)
    torch.testing.assert_close((ours, torch.autograd.grad(ours, logp)), (theirs, torch.autograd.grad(theirs, logp)))
    scored = trainer._generate_and_score_completions([{"prompt": "Which?"}] * 12)
    torch.testing.assert_close(advantages, scored["advantages"], atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"beta": 0.04, "use_bias_correction_kl": False}])
def test_advantages_loss_and_gradient_equal_trls(tiny, tmp_path, options):
    assert_same_loss(make_trainer(tiny, tmp_path, **options), grpo, options.get("beta", 0))


def test_trls_default_kl_term_is_not_the_papers(tiny, tmp_path):
    """It multiplies the estimate by the ratio, which changes the gradient. paper.md says so."""
    with pytest.raises(AssertionError, match="not close"):
        assert_same_loss(make_trainer(tiny, tmp_path, beta=0.04), grpo, 0.04)
