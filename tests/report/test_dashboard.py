import re

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from torch.utils.tensorboard import SummaryWriter

from lit_rl.report.dashboard import LAYOUT


def test_tensorboard_reads_the_layout_and_each_chart_takes_only_its_metrics(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_custom_scalars(LAYOUT)
    (event,) = EventAccumulator(str(tmp_path)).Reload().Tensors(metadata.CONFIG_SUMMARY_TAG)
    layout = layout_pb2.Layout.FromString(event.tensor_proto.string_val[0])

    def charts_of(name):
        charts = [chart for category in layout.category for chart in category.chart]
        return [chart.title for chart in charts if any(re.match(tag, name) for tag in chart.multiline.tag)]

    assert charts_of("train/reward") == charts_of("val/reward") == ["Reward"]
    assert charts_of("train/rewards/correct") == ["Reward by function"]
    assert charts_of("val/gsm8k/reward") == ["Reward by validation set"]
    assert charts_of("train/gsm8k/reward") == ["Reward by source"]
    assert charts_of("train/rewards/reward") == ["Reward by function"]
    assert charts_of("train/kl_coef") == ["KL coefficient"]
    assert charts_of("val/pass_at_4/reward") == ["Pass@k by function"]
    assert charts_of("val/pass_at_4_se") == charts_of("val/pass_at_4/correct_se") == []
