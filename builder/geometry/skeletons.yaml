# Named skeletons. `joints` is in the order of its source, and `bones` lists chains of joints.
# A joint's twin is the one whose name has the other side, and `twins` adds pairs that names do not show. Bones are
# mirrored to the other side. `after` names the skeleton whose joints come first. tail{1-3} is tail1 tail2 tail3.

coco:  # The "keypoints" of COCO's person category.
  joints: >
    nose left_eye right_eye left_ear right_ear left_shoulder right_shoulder left_elbow right_elbow left_wrist right_wrist
    left_hip right_hip left_knee right_knee left_ankle right_ankle
  bones:
    - left_ankle left_knee left_hip right_hip right_knee right_ankle
    - left_wrist left_elbow left_shoulder right_shoulder right_elbow right_wrist
    - left_hip left_shoulder left_ear left_eye nose right_eye right_ear right_shoulder right_hip
    - left_eye right_eye

coco_wholebody:  # mmpose's configs/_base_/datasets/coco_wholebody.py. The face has the usual 68 landmarks.
  after: coco
  joints: >
    left_big_toe left_small_toe left_heel right_big_toe right_small_toe right_heel face-{0-67}
    left_hand_root left_thumb{1-4} left_forefinger{1-4} left_middle_finger{1-4} left_ring_finger{1-4} left_pinky_finger{1-4}
    right_hand_root right_thumb{1-4} right_forefinger{1-4} right_middle_finger{1-4} right_ring_finger{1-4}
    right_pinky_finger{1-4}
  bones:
    - left_big_toe left_ankle left_small_toe
    - left_ankle left_heel
    - left_hand_root left_thumb{1-4}
    - left_hand_root left_forefinger{1-4}
    - left_hand_root left_middle_finger{1-4}
    - left_hand_root left_ring_finger{1-4}
    - left_hand_root left_pinky_finger{1-4}
  twins:
    face-{0-7} face-{17-21} face-{31-32} face-{36-41} face-{48-50} face-{55-56} face-{60-61} face-65:
      face-{16-9} face-{26-22} face-{35-34} face-{45-42} face-{47-46} face-{54-52} face-{59-58} face-{64-63} face-67

halpe26:  # mmpose's configs/_base_/datasets/halpe26.py. It is Pose2Sim's default.
  after: coco
  joints: head neck pelvis left_big_toe right_big_toe left_small_toe right_small_toe left_heel right_heel
  bones:
    - head neck pelvis
    - left_big_toe left_ankle left_small_toe
    - left_ankle left_heel

mpii:  # mmpose's configs/_base_/datasets/mpii.py.
  joints: >
    right_ankle right_knee right_hip left_hip left_knee left_ankle pelvis thorax upper_neck head_top
    right_wrist right_elbow right_shoulder left_shoulder left_elbow left_wrist
  bones:
    - left_ankle left_knee left_hip pelvis thorax upper_neck head_top
    - left_wrist left_elbow left_shoulder upper_neck

h36m:  # The 17 joints of VideoPose3D, in which the right leg comes first.
  joints: >
    pelvis right_hip right_knee right_ankle left_hip left_knee left_ankle spine thorax neck head
    left_shoulder left_elbow left_wrist right_shoulder right_elbow right_wrist
  bones:
    - left_ankle left_knee left_hip pelvis spine thorax neck head
    - left_wrist left_elbow left_shoulder thorax

openpose25:  # OpenPose's BODY_25.
  joints: >
    nose neck right_shoulder right_elbow right_wrist left_shoulder left_elbow left_wrist pelvis
    right_hip right_knee right_ankle left_hip left_knee left_ankle right_eye left_eye right_ear left_ear
    left_big_toe left_small_toe left_heel right_big_toe right_small_toe right_heel
  bones:
    - left_small_toe left_big_toe left_ankle left_knee left_hip pelvis neck nose left_eye left_ear
    - left_wrist left_elbow left_shoulder neck
    - left_ankle left_heel

panoptic19:  # CMU Panoptic's coco19, as the README of its toolbox lists it.
  joints: >
    neck nose pelvis left_shoulder left_elbow left_wrist left_hip left_knee left_ankle
    right_shoulder right_elbow right_wrist right_hip right_knee right_ankle left_eye left_ear right_eye right_ear
  bones:
    - left_ankle left_knee left_hip pelvis neck nose left_eye left_ear
    - left_wrist left_elbow left_shoulder neck

spin24:  # The last 24 names in SPIN's constants.py, which its tables have as `part` and `S`.
  joints: >
    right_ankle right_knee right_hip left_hip left_knee left_ankle right_wrist right_elbow right_shoulder
    left_shoulder left_elbow left_wrist neck head_top pelvis thorax spine jaw head nose left_eye right_eye left_ear right_ear
  bones:
    - left_ankle left_knee left_hip left_shoulder neck head_top
    - left_wrist left_elbow left_shoulder
    - left_hip pelvis spine thorax neck jaw head
    - nose left_eye left_ear

4dhumans44:  # 4D-Humans has OpenPose's 25, and then the first 19 of SPIN's 24.
  after: openpose25
  joints: >
    right_ankle_spin right_knee_spin right_hip_spin left_hip_spin left_knee_spin left_ankle_spin
    right_wrist_spin right_elbow_spin right_shoulder_spin left_shoulder_spin left_elbow_spin left_wrist_spin
    neck_spin head_top pelvis_spin thorax spine jaw head
  bones:
    - left_ankle_spin left_knee_spin left_hip_spin left_shoulder_spin neck_spin head_top
    - left_wrist_spin left_elbow_spin left_shoulder_spin

smpl22:  # This and the other human models are from smplx/joint_names.py. All of them begin with these joints.
  joints: >
    pelvis left_hip right_hip spine1 left_knee right_knee spine2 left_ankle right_ankle spine3 left_foot right_foot
    neck left_collar right_collar head left_shoulder right_shoulder left_elbow right_elbow left_wrist right_wrist
  bones:
    - left_foot left_ankle left_knee left_hip pelvis spine{1-3} neck head
    - left_wrist left_elbow left_shoulder left_collar spine3

smpl:
  after: smpl22
  joints: left_hand right_hand
  bones: [left_wrist left_hand]

smplh:
  after: smpl22
  joints: &fingers >
    left_index{1-3} left_middle{1-3} left_pinky{1-3} left_ring{1-3} left_thumb{1-3}
    right_index{1-3} right_middle{1-3} right_pinky{1-3} right_ring{1-3} right_thumb{1-3}
  bones:
    - left_index{3-1} left_wrist left_middle{1-3}
    - left_pinky{3-1} left_wrist left_ring{1-3}
    - left_wrist left_thumb{1-3}

smplx:
  after: smpl22
  joints: [jaw left_eye_smplhf right_eye_smplhf, *fingers]
  bones:
    - jaw head left_eye_smplhf
    - left_index{3-1} left_wrist left_middle{1-3}
    - left_pinky{3-1} left_wrist left_ring{1-3}
    - left_wrist left_thumb{1-3}

smplx127:  # What the smplx package returns by default, and BEDLAM's `gtkps`.
  after: smplx
  joints: >
    nose right_eye left_eye right_ear left_ear left_big_toe left_small_toe left_heel right_big_toe right_small_toe right_heel
    left_thumb left_index left_middle left_ring left_pinky right_thumb right_index right_middle right_ring right_pinky
    right_eye_brow{1-5} left_eye_brow{5-1} nose{1-4} right_nose_{2-1} nose_middle left_nose_{1-2}
    right_eye{1-6} left_eye{4-1} left_eye{6-5} right_mouth_{1-3} mouth_top left_mouth_{3-1} left_mouth_{5-4} mouth_bottom
    right_mouth_{4-5} right_lip_{1-2} lip_top left_lip_{2-1} left_lip_3 lip_bottom right_lip_3

mano:  # One hand, in the order of the hands of SMPL-H. A mirror makes it the other hand.
  joints: wrist index{1-3} middle{1-3} pinky{1-3} ring{1-3} thumb{1-3}
  bones: ["index{3-1} wrist middle{1-3}", "pinky{3-1} wrist ring{1-3}", "wrist thumb{1-3}"]

smal33:  # The order of aitviewer's SMAL_JOINT_NAMES.
  joints: >
    pelvis pelvis0 spine spine{0-3} left_front_leg{1-3} left_front_foot right_front_leg{1-3} right_front_foot neck head
    left_hind_leg{1-3} left_hind_foot right_hind_leg{1-3} right_hind_foot tail{1-7} mouth
  bones:
    - tail{7-1} pelvis pelvis0 spine spine{0-3} neck head mouth
    - spine3 left_front_leg{1-3} left_front_foot
    - pelvis left_hind_leg{1-3} left_hind_foot

smal:
  after: smal33
  joints: left_ear right_ear
  bones: [head left_ear]
