import pytest
import torch

from orchestrator.networks.layers import InputLayer


def front_end(dim, channels, subsampling=3):
    sizes = {"feature_dim": dim, "conv_channels": channels, "frame_subsampling_factor": subsampling}
    torch.manual_seed(0)
    return InputLayer({**sizes, "hidden_dim": 6})


@pytest.mark.parametrize("dim", [1, 7, 8, 9, 10, 13, 40, 83])
@pytest.mark.parametrize(("channels", "subsampling"), [(0, 3), (2, 1), (2, 3), (5, 4)])
def test_any_features_give_a_frame_for_each_output(dim, channels, subsampling):
    for frames in (1, 11, 12):
        outputs = front_end(dim, channels, subsampling)(torch.randn(2, frames, dim))
        assert outputs.shape == (2, -(-frames // subsampling), 6)


def test_each_filter_meets_each_band_and_the_better_of_two_places_is_kept():
    layer, features = front_end(12, 3), torch.randn(1, 7, 12)
    bands = [layer.filters(features[0, :, first : first + 8].flatten()) for first in (0, 2, 4)]
    pooled = torch.cat([torch.maximum(bands[0], bands[1]), bands[2]]).relu()
    torch.testing.assert_close(layer(features)[0, 1], (layer.weight @ pooled + layer.bias).relu())
