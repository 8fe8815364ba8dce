"""The codecs of Zarr and numcodecs, on a real NetCDF field."""

import json
from pathlib import Path

import numpy as np
import pytest

import tare

zarr = pytest.importorskip("zarr")
numcodecs = pytest.importorskip("numcodecs")
xarray = pytest.importorskip("xarray")
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

FIELDS = Path("/usr/share/ferret-vis/data")


def codec(**configuration):
    return {"name": "tare", "configuration": configuration}


def field(file, name):
    if not FIELDS.exists():
        pytest.skip("needs Debian's ferret-datasets")
    return xarray.open_dataset(FIELDS / file, decode_times=False)[[name]].load()


class CountingStore(zarr.storage.LocalStore):
    fetched = 0

    async def get(self, key, prototype=None, byte_range=None):
        found = await super().get(key, prototype, byte_range)
        self.fetched += len(found or "") if "/c/" in key else 0
        return found


def test_a_netcdf_field_is_written_through_xarray_and_read_at_three_precisions(tmp_path):
    winds = field("monthly_navy_winds.cdf", "UWND")
    encoding = {"serializer": codec(abs_error=0.001), "compressors": None, "chunks": (44, 73, 144)}
    winds.to_zarr(tmp_path, encoding={"UWND": encoding})
    fetched = []
    for bound in (0.1, 0.01, 0.001):
        store = CountingStore(tmp_path, read_only=True)
        with zarr.config.set({"tare.abs_error": bound}):
            found = xarray.open_zarr(store, chunks=None, decode_times=False).UWND.values
        assert bound / 2 < np.abs(found - winds.UWND.values).max() <= bound
        fetched.append(store.fetched)
    assert fetched[0] < 0.6 * fetched[1] < 0.5 * fetched[2] < winds.UWND.nbytes / 5
    with zarr.config.set({"tare.abs_error": 1e-4}), pytest.raises(tare.TareError, match="within"):
        zarr.open_array(tmp_path / "UWND")[0]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_land_stays_missing(tmp_path, zarr_format):
    sea = field("coads_climatology.cdf", "SST")
    sea.SST.encoding = {"_FillValue": -99.9}
    options = {"abs_error": 0.01}
    if zarr_format == 2:
        sea.SST.encoding["compressors"] = [numcodecs.get_codec({"id": "tare", **options})]
    else:
        sea.SST.encoding["serializer"] = codec(**options)
    sea.to_zarr(tmp_path, zarr_format=zarr_format)
    found = xarray.open_zarr(tmp_path, chunks=None, decode_times=False).SST.values
    assert np.isnan(found).mean() > 0.3
    np.testing.assert_allclose(found, sea.SST.values, rtol=0, atol=0.01)
    assert np.nanmax(np.abs(found - sea.SST.values)) > 0.005


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"shards": (40, 40)},
        {"filters": [{"name": "transpose", "configuration": {"order": (1, 0)}}]},
    ],
    ids=["plain", "sharded", "transposed"],
)
def test_selections_edges_and_absent_chunks(tmp_path, layout):
    values = np.random.default_rng(0).normal(size=(50, 45))
    values[40:] = values[3, 4] = -7.7
    array = zarr.create_array(
        tmp_path, shape=values.shape, dtype="f8", chunks=(20, 10), fill_value=-7.7,
        serializer=codec(abs_error=1e-3), compressors=None, **layout,
    )  # fmt: skip
    array[:] = values
    assert '"tare"' in json.dumps(json.loads((tmp_path / "zarr.json").read_text())["codecs"])
    for settings, bound in [({}, 1e-3), ({"tare.abs_error": 0.1}, 0.1)]:
        with zarr.config.set(settings):
            again = zarr.open_array(tmp_path)
            assert again[3, 4] == -7.7
            for region in [..., np.s_[7], np.s_[5:47:3, -1], np.s_[[1, 30], [2, 44]]]:
                np.testing.assert_allclose(again[region], values[region], rtol=0, atol=bound)
            picked = again.oindex[[1, 2, 33], 4:30]
            np.testing.assert_allclose(picked, values[[1, 2, 33], 4:30], rtol=0, atol=bound)


def test_a_loose_setting_does_not_reach_what_is_written(tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 3, 4, 5, 6))
    array = zarr.create_array(
        tmp_path, data=values, serializer=codec(abs_error=1e-3), compressors=None
    )
    with zarr.config.set({"tare.abs_error": 1}):
        array[0, 0] = values[0, 0]
    np.testing.assert_allclose(array[:], values, rtol=0, atol=1e-3)


@pytest.mark.parametrize("layout", ["plain", "sharded", "format 2"])
def test_a_chunk_that_is_written_row_by_row_keeps_its_bound(tmp_path, layout):
    values = np.random.default_rng(0).normal(size=(12, 40))
    options = {
        "plain": {"serializer": codec(abs_error=0.01)},
        "sharded": {"serializer": codec(abs_error=0.01), "shards": (12, 40)},
        "format 2": {"compressors": {"id": "tare", "abs_error": 0.01}, "zarr_format": 2},
    }[layout]
    array = zarr.create_array(tmp_path, shape=(12, 40), chunks=(12, 20), dtype="f8", **options)
    for row in range(12):
        array[row] = values[row]
    assert 0 < np.abs(array[:] - values).max() <= 0.01


@pytest.mark.parametrize("order", "CF")
def test_format_2_keeps_the_order_and_loses_nothing_unasked(tmp_path, order):
    values = np.random.default_rng(0).normal(size=(30, 20)).astype("f4")
    options = {"shape": values.shape, "dtype": "f4", "zarr_format": 2, "order": order}
    zarr.create_array(tmp_path, compressors={"id": "tare"}, **options)[:] = values
    assert np.array_equal(zarr.open_array(tmp_path)[:], values)


def test_a_bad_bound_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(tare.TareError, match="abs_error"):
        zarr.create_array(tmp_path, shape=(3,), dtype="f4", serializer=codec(abs_error=-1))
    with pytest.raises(tare.TareError, match="rel_error"):
        numcodecs.get_codec({"id": "tare", "rel_error": float("nan")})
