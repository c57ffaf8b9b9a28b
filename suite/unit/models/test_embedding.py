import unittest

import torch
from torch.testing import assert_close

from goldens.models import GPTEmbedding, TransformerConfig

# Every id would be valid in either table, so only the values can tell swapped arguments.
TOKENS = torch.tensor([[3, 0, 0, 2], [1, 3, 1, 0]])
POSITIONS = torch.tensor([[0, 1, 2, 3], [3, 2, 0, 1]])


def build(vocab_size=100, **options):
    torch.manual_seed(0)
    return GPTEmbedding(TransformerConfig(hidden_size=12, **options), vocab_size=vocab_size, max_sequence_length=4)


class EmbeddingTest(unittest.TestCase):
    def test_construction(self):
        model = build()
        self.assertEqual(sum(parameter.numel() for parameter in model.parameters()), 1248)
        self.assertEqual(model.config, TransformerConfig(12, 0.1, 0.02, False))
        self.assertEqual((model.vocab_size, model.max_sequence_length), (100, 4))
        children = [name for name, _ in model.named_children()]
        self.assertEqual(children, ["word_embeddings", "position_embeddings", "embedding_dropout"])

    def test_initial_spread(self):
        for table in GPTEmbedding(TransformerConfig(100, init_method_std=0.5), 100, 100).parameters():
            self.assertAlmostEqual(table.std().item(), 0.5, delta=0.03)

    def test_each_vector_is_its_word_plus_its_position(self):
        model = build().eval()
        output = model(TOKENS, POSITIONS)
        self.assertEqual(output.shape, (4, 2, 12))
        self.assertTrue(output.is_contiguous())
        for row in range(2):
            for step in range(4):
                word = model.word_embeddings.weight[TOKENS[row, step]]
                position = model.position_embeddings.weight[POSITIONS[row, step]]
                self.assertTrue(torch.equal(output[step, row], word + position))

    def test_one_row_of_positions_serves_the_batch(self):
        model = build().eval()
        assert_close(model(TOKENS, POSITIONS[:1]), model(TOKENS, POSITIONS[:1].expand(2, 4)), rtol=0, atol=0)

    def test_dropout_zeroes_some_and_scales_the_rest(self):
        model = build(hidden_dropout=0.5)
        dropped, whole = model.train()(TOKENS, POSITIONS), model.eval()(TOKENS, POSITIONS)
        kept = dropped != 0
        self.assertTrue(0.25 < kept.float().mean() < 0.75)
        self.assertTrue(torch.equal(dropped[kept], 2 * whole[kept]))

    def test_zero_parameters_zeroes_every_element(self):
        model = build()
        model.zero_parameters()
        self.assertEqual([table.count_nonzero().item() for table in model.parameters()], [0, 0])

    def test_fp32_residual_widens_and_never_narrows(self):
        for dtype, expected in ((torch.bfloat16, torch.float32), (torch.float64, torch.float64)):
            self.assertEqual(build(fp32_residual_connection=True).to(dtype)(TOKENS, POSITIONS).dtype, expected)
            self.assertEqual(build().to(dtype)(TOKENS, POSITIONS).dtype, dtype)

    def test_ids_move_to_the_modules_device(self):
        model, seen = build().to("meta"), []
        for table in (model.word_embeddings, model.position_embeddings):
            table.register_forward_pre_hook(lambda _, args: seen.append(args[0].device.type))
        self.assertTrue(model(TOKENS, POSITIONS).is_meta)
        self.assertEqual(seen, ["meta", "meta"])

    def test_exports(self):
        model = build().eval()
        exported = torch.export.export(model, (TOKENS, POSITIONS)).module()
        assert_close(exported(TOKENS + 9, POSITIONS), model(TOKENS + 9, POSITIONS), rtol=0, atol=0)

    def test_bad_arguments_are_named(self):
        for name, value in (("hidden_dropout", 10), ("init_method_std", -1), ("vocab_size", 0)):
            with self.subTest(name), self.assertRaisesRegex(ValueError, name):
                build(**{name: value})
        for tokens, positions in ((TOKENS[0], POSITIONS[0]), (TOKENS, POSITIONS[:, :1])):
            with self.assertRaisesRegex(ValueError, r"\[batch, sequence\]"):
                build()(tokens, positions)
