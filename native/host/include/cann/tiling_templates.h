// Ranked tiling classes: Ops::Base's, and the copy that each of the vendor's repositories keeps in common/, for a
// project that was taken out of one.
#pragma once
#include "opbase.h"

#ifndef ASCENDC_EXTERN_C
#define ASCENDC_EXTERN_C
#endif

namespace Ops::Base {

struct AiCoreParams {
    uint64_t ubSize = 0, blockDim = 0, numBlocks = 0, aicNum = 0, l1Size = 0, l0aSize = 0, l0bSize = 0, l0cSize = 0;
};

struct CompileInfoCommon {
    uint32_t aivNum, aicNum;
    uint64_t ubSize, l1Size, l0aSize, l0bSize, l0cSize, l2CacheSize;
    int64_t coreNum;
    int32_t socVersion;
    uint32_t rsvd;
};

class TilingBaseClass {
public:
    explicit TilingBaseClass(gert::TilingContext* context) : context_(context) {}
    virtual ~TilingBaseClass() = default;
    virtual void Reset(gert::TilingContext* context) { context_ = context; }

    // GRAPH_PARAM_INVALID passes the case on to the next class.
    ge::graphStatus DoTiling() {
        ge::graphStatus status = GetShapeAttrsInfo();
        if (!status) status = GetPlatformInfo();
        if (!status && !IsCapable()) status = ge::GRAPH_PARAM_INVALID;
        if (!status) status = DoOpTiling();
        if (!status) status = DoLibApiTiling();
        if (!status) status = GetWorkspaceSize();
        if (!status) status = PostTiling();
        if (!status) context_->SetTilingKey(GetTilingKey());
        return status;
    }

protected:
    virtual bool IsCapable() = 0;
    virtual ge::graphStatus GetPlatformInfo() = 0;
    virtual ge::graphStatus GetShapeAttrsInfo() = 0;
    virtual ge::graphStatus DoOpTiling() = 0;
    virtual ge::graphStatus DoLibApiTiling() = 0;
    virtual uint64_t GetTilingKey() const = 0;
    virtual ge::graphStatus GetWorkspaceSize() = 0;
    virtual ge::graphStatus PostTiling() = 0;
    virtual void DumpTilingInfo() {}
    int64_t DefaultTilingInfoDump() { return 0; }
    std::string GetShapeDebugStr(const gert::Shape& shape) const { return ToString(shape); }
    std::string GetTilingContextDebugStr() const { return ""; }
    std::string GetTilingDataDebugStr() const { return ""; }
    static uint32_t CalcTschBlockDim(uint32_t slices, uint32_t cubes, uint32_t vectors) {
        return Platform_().CalcTschBlockDim(slices, cubes, vectors);
    }

    gert::TilingContext* context_;
    std::unique_ptr<platform_ascendc::PlatformAscendC> ascendcPlatform_;
    uint32_t blockDim_ = 0;
    uint64_t workspaceSize_ = 0, tilingKey_ = 0;
    AiCoreParams aicoreParams_;
};

}  // namespace Ops::Base

namespace bn3dlab::host::repository {

using Ops::Base::AiCoreParams;
using Ops::Base::CompileInfoCommon;
using Ops::Base::EnsureNotScalar;
using Ops::Base::IsRegbaseSocVersion;
using Ops::Base::TilingBaseClass;

class TilingRegistry {
public:
    static TilingRegistry& GetInstance() {
        static TilingRegistry registry;
        return registry;
    }
    template <class Class>
    int Add(const char* op_type, int rank) {
        classes_[op_type].emplace(rank, [](gert::TilingContext* context) { return Class(context).DoTiling(); });
        return 0;
    }
    ge::graphStatus DoTilingImpl(gert::TilingContext* context) {
        for (const auto& [rank, tile] : classes_[context->GetNodeType()]) {
            if (const ge::graphStatus status = tile(context); status != ge::GRAPH_PARAM_INVALID) return status;
        }
        BN3DLAB_EXPLAIN("no tiling class of $ takes this case", context->GetNodeType());
        return ge::GRAPH_FAILED;
    }

private:
    std::map<std::string, std::map<int, gert::OpImplRegisterV2::TilingKernelFunc>> classes_;
};

}  // namespace bn3dlab::host::repository

// clang-format off
namespace Ops::NN::Optiling { using namespace bn3dlab::host::repository; }
namespace Ops::NN::OpTiling { using namespace bn3dlab::host::repository; }
namespace Ops::Math::OpTiling { using namespace bn3dlab::host::repository; }
namespace Ops::Cv::OpTiling { using namespace bn3dlab::host::repository; }
namespace Ops::Transformer::OpTiling { using namespace bn3dlab::host::repository; }
// clang-format on

#ifndef REGISTER_TILING_TEMPLATE
#define REGISTER_TILING_TEMPLATE(op_type, Class, rank) \
    static int BN3DLAB_UNIQUE = ::bn3dlab::host::repository::TilingRegistry::GetInstance().Add<Class>(op_type, rank)
#define REGISTER_OPS_TILING_TEMPLATE(op_type, Class, rank) REGISTER_TILING_TEMPLATE(#op_type, Class, rank)
#endif
