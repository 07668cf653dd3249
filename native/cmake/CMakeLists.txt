# Evaluates an operator project's CMake files without building. bn3dlab reads the vendor's calls from CMake's trace.
# It sets the folders BN3DLAB_PROJECT and BN3DLAB_ROOT, and BN3DLAB_UNKNOWN: further commands that are to do nothing.
cmake_minimum_required(VERSION 3.21)
project(evaluation NONE)

set(BN3DLAB_VENDORS
    add_kernel_sources add_ops_compile_options npu_op_kernel_options npu_op_kernel_sources
    npu_op_code_gen npu_op_device_tiling_library npu_op_kernel_library npu_op_library npu_op_package npu_op_package_add
    add_aicpu_cust_kernel_modules add_aicpu_kernel_modules add_npu_support_target add_ops_info_target get_system_info
    add_bin_compile_target add_kernels_compile add_ops_impl_target opbuild skip_aicpu_kernel)
# These need a toolchain or a target, write files, or would stop the evaluation.
set(BN3DLAB_BUILDING
    add_custom_command add_custom_target add_dependencies add_executable add_library add_test cmake_minimum_required
    cmake_policy configure_file enable_language exec_program export find_file find_library find_package find_path
    find_program get_target_property install make_directory message set_target_properties target_compile_definitions
    target_compile_features target_compile_options target_include_directories target_link_directories
    target_link_libraries target_link_options target_sources try_compile try_run write_file)
foreach(name IN LISTS BN3DLAB_VENDORS BN3DLAB_BUILDING BN3DLAB_UNKNOWN)
  function(${name})
  endfunction()
endforeach()

macro(project name)
  set(PROJECT_NAME ${name})
  set(PROJECT_SOURCE_DIR "${CMAKE_CURRENT_SOURCE_DIR}")
  if(PROJECT_SOURCE_DIR STREQUAL BN3DLAB_PROJECT)
    set(CMAKE_SOURCE_DIR "${BN3DLAB_PROJECT}")
  endif()
endmacro()

# No program runs. What it would print is BN3DLAB_OUTPUT, which shows if the kernel's options depend on it.
function(execute_process)
  cmake_parse_arguments(RUN "" "OUTPUT_VARIABLE;RESULT_VARIABLE" "" ${ARGN})
  foreach(name ${RUN_OUTPUT_VARIABLE} ${RUN_RESULT_VARIABLE})
    set(${name} "${BN3DLAB_OUTPUT}" PARENT_SCOPE)
  endforeach()
endfunction()

macro(file action)
  if("${action}" MATCHES "^(GLOB.*|READ|READ_SYMLINK|STRINGS|SIZE|MD5|SHA.*|.*_PATH)$")
    _file(${ARGV})
  endif()
endmacro()

macro(set_property scope)
  if("${scope}" MATCHES "^(GLOBAL|DIRECTORY|CACHE)$")
    _set_property(${ARGV})
  endif()
endmacro()

# Each folder is entered once, and its build folder is ours.
macro(add_subdirectory folder)
  get_filename_component(bn3dlab_folder "${folder}" ABSOLUTE)
  string(MD5 bn3dlab_name "${bn3dlab_folder}")
  if(NOT EXISTS "${BN3DLAB_SCRATCH}/${bn3dlab_name}")
    _add_subdirectory("${bn3dlab_folder}" "${BN3DLAB_SCRATCH}/${bn3dlab_name}")
  endif()
endmacro()

set(BN3DLAB_SCRATCH "${CMAKE_BINARY_DIR}")
set(CMAKE_SOURCE_DIR "${BN3DLAB_ROOT}")
set(PROJECT_SOURCE_DIR "${BN3DLAB_ROOT}")
set(OP_DIR "${BN3DLAB_PROJECT}")
get_filename_component(OP_NAME "${OP_DIR}" NAME)
foreach(bn3dlab_part "" /op_host /op_kernel)
  if(EXISTS "${BN3DLAB_PROJECT}${bn3dlab_part}/CMakeLists.txt")
    add_subdirectory("${BN3DLAB_PROJECT}${bn3dlab_part}")
  endif()
endforeach()
